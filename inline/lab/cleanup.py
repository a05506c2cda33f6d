"""Clears a lab away when its owner ends, even by SIGKILL: that closes our standard input.

Run as a script, with the owner's process id, the lab's folder and an inherited descriptor for each
namespace. Holding those open keeps the kernel from giving their numbers to anybody else's namespace.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

ROUNDS = 500


def processes_in(namespaces: set[str]) -> list[int]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if str((process / "ns/net").readlink()) in namespaces:
                found.append(int(process.name))
    return found


def clean_up(owner: int, folder: str, descriptors: list[str]) -> None:
    namespaces = {str(Path("/proc/self/fd", descriptor).readlink()) for descriptor in descriptors}
    sys.stdin.buffer.read()
    # A supervisor may start a new child while we kill its old one, so look again until none is left.
    for _ in range(ROUNDS):
        if not (left := [pid for pid in processes_in(namespaces) if pid != owner]):
            break
        for pid in left:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    clean_up(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
