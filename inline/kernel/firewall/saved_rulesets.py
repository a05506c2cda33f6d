"""Taking Inline's part out of a ruleset that was saved for the next boot.

Inline's rules name its ipsets, which do not exist at boot, and nft cannot read back its listing of them. One
such rule makes the whole file fail to load. `deploy/inline-strip.path` has each of these files stripped as it
is written, and again at boot.
"""

import re
import time
from pathlib import Path

from inline.files import write_atomically
from inline.kernel.firewall.chains import CHAIN_PREFIX, NATIVE_TABLE, SET_PREFIX

SAVED_RULESETS = tuple(
    Path("/etc", name)
    for name in (
        *("iptables/rules.v4", "iptables/rules.v6", "iptables/ipsets", "nftables.conf"),
        *("iptables/iptables.rules", "iptables/ip6tables.rules", "iptables.rules", "iptables.up.rules"),
        *("sysconfig/iptables", "sysconfig/ip6tables", "sysconfig/nftables.conf"),
    )
)
OURS = re.compile(
    "|".join(
        (
            rf"^(:|(\[\d+:\d+\] )?-A ){CHAIN_PREFIX}.*\n",  # as iptables-save prints them
            rf"^.* (-j|-g|jump|goto) {CHAIN_PREFIX}\S+\n",
            rf"^table inet {NATIVE_TABLE} {{\n(\t.*\n|\n)*+}}\n",  # as nft does
            rf"^\tchain {CHAIN_PREFIX}\S+ {{\n(\t\t.*\n)*+\t}}\n\n?",
            rf"^(create|add) {SET_PREFIX}.*\n",  # and ipset
        )
    ).encode(),
    re.MULTILINE,
)
SETTLING_SECONDS, MOST_WAITS = 1, 30


def stripped(saved: bytes) -> bytes:
    return OURS.sub(b"", saved)


def holds_ours(path: Path) -> bool:
    return bool(OURS.search(path.read_bytes()))


def strip(path: Path) -> bool:
    """False if the file holds nothing of Inline's. Raises OSError."""
    if not holds_ours(path):
        return False
    for _ in range(MOST_WAITS):
        saved = path.read_bytes()
        time.sleep(SETTLING_SECONDS)
        if path.read_bytes() == saved:  # or else it is still being written, and its end would be lost
            write_atomically(path.resolve(), stripped(saved))
            return True
    raise OSError(0, "it keeps changing")
