"""Compiles the modules that pyproject.toml lists under `[tool.inline]`, with mypyc.

INLINE_COMPILE=0 builds the same source as plain Python. INLINE_COMPILE=quick does not optimise, which is
enough to find what mypyc refuses.
"""

import os
import tomllib
from pathlib import Path

from setuptools import setup


def extensions() -> list:
    mode = os.environ.get("INLINE_COMPILE")
    if mode == "0":
        return []
    from mypyc.build import mypycify

    patterns = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["tool"]["inline"]["compiled"]
    modules = sorted(str(path) for pattern in patterns for path in Path("inline").glob(pattern))
    # The build has none of the run-time dependencies; `make lint` is the strict check.
    relaxed = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    level = "0" if mode == "quick" else "3"
    built = mypycify([*relaxed, *modules], opt_level=level, debug_level="0", group_name="inline.hot")
    for extension in built:
        # This one warning takes gcc longer than optimising does, in a file of 300,000 lines.
        extension.extra_compile_args = [*extension.extra_compile_args, "-Wno-misleading-indentation"]
    return built


setup(ext_modules=extensions(), options={"build_ext": {"parallel": os.cpu_count()}})
