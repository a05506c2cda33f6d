"""Compiles the modules that pyproject.toml lists under `[tool.inline]`, with mypyc.

INLINE_COMPILE=0 builds the same source as plain Python. INLINE_COMPILE=quick does not optimise, which is
enough to find what mypyc refuses. The BPF program is built too, where clang and libbpf's headers are.
"""

import os
import shutil
import subprocess
import sysconfig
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


def build_bpf() -> None:
    """In place, so that the checkout has the program as well."""
    if not (shutil.which("clang") and Path("/usr/include/bpf/bpf_helpers.h").exists()):
        return
    folder = Path("inline/kernel/xdp")
    system_headers = f"-I/usr/include/{sysconfig.get_config_var('MULTIARCH')}"
    clang = ["clang", "-target", "bpf", "-O2", "-g", "-fdebug-compilation-dir=.", "-Wall", system_headers]
    subprocess.run([*clang, "-c", "program.c", "-o", "plain.bpf"], cwd=folder, check=True)


build_bpf()
setup(ext_modules=extensions(), options={"build_ext": {"parallel": os.cpu_count()}})
