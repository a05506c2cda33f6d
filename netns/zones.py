"""The zones that the drills' servers load: the same records, unsigned and signed."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path

from inline.lab import plan

UNSIGNED = "example.test"
SIGNED = "signed.test"
HOSTS = 2000


def _texts(owner, count, size):
    return [f'{owner} TXT "{f"{number:04}".ljust(size, "x")}"' for number in range(count)]


@cache
def unsigned_text(origin):
    lines = [
        f"$ORIGIN {origin}.",
        "$TTL 300",
        "@ SOA ns hostmaster 1 3600 600 86400 300",
        "@ NS ns",
        "@ MX 10 www",
        *(f"{owner} A {plan.SERVER.v4}" for owner in ("@", "ns", "www")),
        *(f"{owner} AAAA {plan.SERVER.v6}" for owner in ("@", "ns", "www")),
        *_texts("@", 3, 200),
        *_texts("large", 4, 200),  # Fits in 1,232 bytes with its signature.
        *_texts("huge", 15, 200),  # Needs fragments.
        *(f"crowded A 198.51.100.{host}" for host in range(100, 140)),  # Over 512 bytes.
        "*.wild A 198.51.100.80",
        *_texts("*.wild", 4, 200),
        "child NS ns.child",
        "ns.child A 198.51.100.54",
    ]
    for number in range(HOSTS):
        lines += [f"host{number} A 198.18.{number // 250}.{number % 250 + 1}"]
        lines += [f"host{number} TXT" + f' "{f"{number:04}-" * 50}"' * 2]
    return "\n".join([*lines, ""])


@cache
def signed_text(origin):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "zone").write_text(unsigned_text(origin))
        for command in (
            f"dnssec-keygen -q -a ECDSAP256SHA256 -f KSK {origin}",
            f"dnssec-signzone -q -S -z -o {origin} -f signed zone",
        ):
            subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        return Path(folder, "signed").read_text()


def write_zones(folder, signed):
    """Write the zone files, and return their paths by origin."""
    texts = {UNSIGNED: unsigned_text(UNSIGNED)} | ({SIGNED: signed_text(SIGNED)} if signed else {})
    for origin, text in texts.items():
        (folder / origin).write_text(text)
    return {origin: folder / origin for origin in texts}
