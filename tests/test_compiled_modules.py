"""The list of modules that mypyc compiles, in pyproject.toml."""

import re
import tomllib
from pathlib import Path

TOP = Path(__file__).parents[1]
PACKAGE = TOP / "inline"
PATTERNS = tomllib.loads((TOP / "pyproject.toml").read_text())["tool"]["inline"]["compiled"]
NATIVE_TYPES = re.compile(r"^(from|import) (mypy_extensions|librt)\b", re.MULTILINE)


def test_every_module_that_imports_native_types_is_compiled():
    native = {path for path in PACKAGE.rglob("*.py") if NATIVE_TYPES.search(path.read_text())}
    assert PACKAGE / "wire/fast.py" in native
    assert native - {path for pattern in PATTERNS for path in PACKAGE.glob(pattern)} == set()


def test_every_pattern_still_names_a_module():
    assert [pattern for pattern in PATTERNS if not list(PACKAGE.glob(pattern))] == []
