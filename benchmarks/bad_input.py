"""How soon an enormous or hostile file is read or refused, with 1 GiB of memory.

Run: python -m benchmarks.bad_input
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from inline.lab.gateway import INLINE

TARGET_SECONDS = 2
MB = 1_000_000
IMPORT, SKIPPING = ("decisions", "import"), ("decisions", "import", "--skip-invalid")

# Each file's command, the exit status that is right for it, and its text.
FILES = {
    "one address (the floor)": (IMPORT, 0, lambda: "203.0.113.7"),
    "a line with 200,000 spaces": (IMPORT, 0, lambda: "203.0.113.7" + " " * 200_000 + "# scanner"),
    "2 MB of IPv6 ranges": (
        IMPORT,
        2,
        lambda: "".join(f"{n:x}::1-ffff::fffe\n" for n in range(1, 60_000)) * 2,
    ),
    "16 MB of junk lines": (IMPORT, 2, lambda: "this is no address at all\n" * 620_000),
    "the same, with --skip-invalid": (SKIPPING, 2, lambda: "this is no address at all\n" * 620_000),
    "16 MB of near misses, likewise": (SKIPPING, 2, lambda: "host 203.0.113.999 x\n" * 760_000),
    "16 MB of junk in one line": (IMPORT, 2, lambda: "a.1.1 " * (16 * MB // 6)),
    "16 MB of empty JSON lists": (IMPORT, 2, lambda: '{"a": [' + "[]," * (16 * MB // 3) + "[]]}"),
    "600,000 addresses": (
        IMPORT,
        2,
        lambda: "".join(f"2001:db8::{n >> 16:x}:{n & 65535:x}\n" for n in range(600_000)),
    ),
    "4 MB of bad TOML entries": (("check", "--rules"), 2, lambda: "decisions.block = [" + '"x",' * MB + "]"),
    "4 MB of unknown TOML keys": (
        ("check", "--rules"),
        2,
        lambda: "".join(f"key{n}=1\n" for n in range(340_000)),
    ),
    "560 kB of YAML aliases": (
        ("import",),
        2,
        lambda: f"config_version: &a {'x' * 160_000}\nx: [{'*a, ' * 100_000}]",
    ),
}


def limit_memory():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))


def measure(folder, words, text):
    (folder / "rules.toml").write_text(f'gateway.state_dir = "{folder}/state"')
    (folder / "input").write_text(text)
    rules = ["--rules", folder / "rules.toml"] if words[0] == "decisions" else []
    started = time.monotonic()
    ran = subprocess.run(
        [*INLINE, *words, folder / "input", *rules], capture_output=True, preexec_fn=limit_memory, timeout=60
    )
    return time.monotonic() - started, ran.returncode


def main():
    floor, is_met = None, True
    for name, (words, right_status, text) in FILES.items():
        with tempfile.TemporaryDirectory() as folder:
            seconds, status = measure(Path(folder), words, text())
        floor = floor or seconds
        result = {0: "read", 2: "refused"}.get(status, f"status {status}")
        print(f"{name:<32} {result:<8} {seconds:5.2f} s, {seconds / floor:4.1f} times the floor", flush=True)
        is_met &= status == right_status and seconds < TARGET_SECONDS
    return is_met


if __name__ == "__main__":
    sys.exit(0 if main() else f"a result was wrong, or took over {TARGET_SECONDS} s")
