"""The memory that an account and a connection take. Tables take all of theirs at the start."""

import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from inline.engine.engine import Engine
from inline.kernel.enforcer import offered
from inline.rules import parse_rules

LARGE = 2_000_000


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def bytes_per_entry(section, setting):
    """The whole engine, with its tables of fixed size, over the entries that it can hold."""
    rules, before = parse_rules(f"[{section}]\n{setting}"), resident_bytes()
    _held = Engine(rules, offered=offered)
    return (resident_bytes() - before) / getattr(rules, section).max_table_size


def main():
    print(f"| Bytes for each (target: 200) | Default table | Table of {LARGE:,} |\n|---|--:|--:|")
    # A new process for each figure, so that none reuses memory that another freed.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for section, name in (("dns", "DNS account"), ("tcp", "TCP connection")):
            default, large = pool.map(bytes_per_entry, [section] * 2, ["", f"max_table_size = {LARGE}"])
            print(f"| {name} | {default:.0f} | {large:.0f} |")


if __name__ == "__main__":
    main()
