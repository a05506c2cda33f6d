"""The engine does no I/O, reads no clock, and does not know who enforces."""

import ast
from pathlib import Path

import pytest

CORE = Path(__file__).parents[1] / "inline"
OWN = {"engine", "wire", "rules", "metrics", "throttle", "units"}
FOREIGN = {
    "asyncio",
    "datetime",
    "io",
    "os",
    "pathlib",
    "select",
    "socket",
    "subprocess",
    "threading",
    "time",
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name.split(".") for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")


@pytest.mark.parametrize("folder", ["engine", "wire"])
def test_the_core_imports_nothing_of_the_shell(folder):
    imports = [(path.name, name) for path in (CORE / folder).rglob("*.py") for name in imported(path)]
    assert imports
    assert [
        (path, name)
        for path, name in imports
        if name[0] in FOREIGN or (name[0] == "inline" and name[1] not in OWN)
    ] == []
