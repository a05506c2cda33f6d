"""How the cost of each import grows with its file, and that of `inline attacks` with the history.

Run: python -m benchmarks.growth
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

from inline.attacks.store import AttackStore, stored_form
from inline.decisions.editor import Editor
from inline.decisions.lists.reader import read_list
from inline.decisions.model import Decision
from inline.importer.convert import convert
from inline.lab.gateway import INLINE
from inline.rules import parse_rules
from tests.attacks.samples import attack

ENTRIES, FACTOR = 2500, 4
MOST_GROWTH = 1.5 * FACTOR
RECORDS, YEAR = 100_000, 365 * 86400
TARGET_SECONDS = 1


def v4(number):
    return IPv4Address(0xC612_0000 + 7 * number)


def v6(number):
    return IPv6Address((0x2001_0DB8 << 96) + 7 * number)


def exempting(clients):
    return f"options {{ rate-limit {{ responses-per-second 5; exempt-clients {{ {clients} }}; }}; }};\n"


def each(count, line):
    return "".join(line(number) + "\n" for number in range(count))


FILES = {
    "named.conf, addresses": lambda count: exempting(each(count, lambda n: f"{v4(n)};")),
    "named.conf, `!` entries": lambda count: exempting(each(count, lambda n: f"!{v4(n)};") + "any;"),
    "named.conf, `!` between networks": lambda count: exempting(
        each(count, lambda n: f"!{v6(4 * n)}; {v6(4 * n)}/124;")
    ),
    "named.conf, acls that share one": lambda count: (
        f"acl all {{ {each(count, lambda n: f'{v4(n)};')} }};"
        + exempting(each(count, lambda n: f"all; !{v6(n)};"))
    ),
    "named.conf, views": lambda count: each(count, lambda n: f"view v{n} {{ rate-limit {{ slip 1; }}; }};"),
    "Corefile, zones": lambda count: each(
        count, lambda n: f"z{n}.test {{\n" + "rrl {\nresponses-per-second 5\n}\n" * (n % 2) + "}"
    ),
    "Corefile, a limit for each zone": lambda count: each(
        count,
        lambda n: f"z{n}.test {{\nrrl {{\nresponses-per-second {n % 999 + 1}\nwindow {n // 999 + 1}\n}}\n}}",
    ),
    "Corefile, zones of one block": lambda count: (
        (zones := each(count, lambda n: f"z{n}.test,"))
        + f"a.test {{\nrrl {zones} a.test {{\nwindow 5\n}}\n}}"
    ),
    "Banjax, addresses": lambda count: (
        "global_decision_lists:\n  nginx_block:\n" + each(count, lambda n: f"  - {v4(n)}")
    ),
    "Banjax, sites": lambda count: (
        "password_protected_paths:\n"
        + each(count, lambda n: f"  s{n}.test: [wp-admin]")
        + "password_hashes:\n"
        + each(count, lambda n: f"  s{n}.test: '{n:064x}'")
        + "per_site_decision_lists:\n"
        + each(count, lambda n: f"  s{n}.test: {{allow: [{v4(n)}]}}")
    ),
    "Banjax, rules": lambda count: (
        "regexes_with_rates:\n" + each(count, lambda n: f"- {{regex: 'GET /{n}', decision: challenge}}")
    ),
}
LISTS = {
    "list, addresses with comments": lambda count: each(count, lambda n: f"{v4(n)} ; r{n}"),
    "list, allows for a site each": lambda count: (
        "ip,type,site\n" + each(count, lambda n: f"{v4(n)},allow,s{n}.test")
    ),
    "list, JSON": lambda count: json.dumps({"a": [{"ip": str(v6(n)), "reason": "x"} for n in range(count)]}),
}


def import_list(text, source):
    like = Decision.make("::", "block", now=time.time(), seconds=60, origin="import")
    with tempfile.TemporaryDirectory() as folder:
        rules = parse_rules(f'gateway.state_dir = "{folder}"')
        assert Editor(rules, print).add(read_list(text, source, like).decisions).added


def import_seconds(take, text):
    started = time.process_time()
    take(text, "the file")
    return time.process_time() - started


def imports_grow_in_proportion():
    is_met = True
    for name, text_of in (FILES | LISTS).items():
        take = import_list if name in LISTS else convert
        small, large = (import_seconds(take, text_of(count)) for count in (ENTRIES, FACTOR * ENTRIES))
        print(f"{name:<34} {FACTOR * ENTRIES:,} in {large:5.2f} s, {large / small:4.1f} times {ENTRIES:,}")
        is_met &= large < MOST_GROWTH * small
    return is_met


def write_history(state_dir):
    """A year of attacks, evenly spaced. Returns each file, with the time of its last change."""
    (folder := AttackStore(state_dir).folder).mkdir()
    record, now, files = stored_form(attack(seconds=4)), time.time(), {}
    for number in range(RECORDS):
        at = now - YEAR * (number + 0.5) / RECORDS
        name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(at))}-{number:06x}"
        record["attack"] |= {"id": name, "started": at - 4, "last_seen": at, "detected": at - 3, "ended": at}
        (path := folder / f"{name}.json").write_text(json.dumps(record))
        files[path] = at
    return files


def listing_seconds(name, rules, *words):
    times = []
    for _ in range(3):
        started = time.monotonic()
        ran = subprocess.run([*INLINE, "attacks", "--rules", rules, *words], capture_output=True, check=True)
        times.append(time.monotonic() - started)
    print(f"{name:<34} {len(ran.stdout.splitlines()) - 1:6,} listed in {min(times):.2f} s", flush=True)
    return min(times)


def history_is_listed_quickly():
    with tempfile.TemporaryDirectory() as folder:
        (rules := Path(folder, "rules.toml")).write_text(f'gateway.state_dir = "{folder}"')
        listing_seconds("no record (the floor)", rules)
        files = write_history(Path(folder))
        listing_seconds("--since 1h, of a copied history", rules, "--since", "1h")
        for path, changed in files.items():
            os.utime(path, (changed, changed))
        listing_seconds("--since 18d", rules, "--since", "18d")
        return listing_seconds(f"--since 1h, of {RECORDS:,}", rules, "--since", "1h") < TARGET_SECONDS


if __name__ == "__main__":
    sys.exit(0 if all([imports_grow_in_proportion(), history_is_listed_quickly()]) else "a target was missed")
