"""Taking Inline's part out of a ruleset that was saved for the next boot.

Inline's rules name its ipsets, which do not exist at boot, and nft cannot read back its listing of them. One
such rule makes the whole file fail to load. Making the sets early would not do: nft would still fail, and
each manual filter has a set of its own. So `deploy/inline-strip.service` strips such files before they load.
"""

import os
import re
import subprocess
import time
from pathlib import Path

from inline.files import write_atomically
from inline.kernel.firewall.chains import CHAIN_PREFIX, NATIVE_TABLE, SET_PREFIX

# grep follows a link only if it is named, so the usual files are.
PLACES = ("etc", "etc/*tables*", "etc/*tables/*", "etc/sysconfig/*tables*", "var/lib/*tables")
# What only a saved ruleset has, and no script or note that mentions Inline's chains.
DECLARATION = f"^(:{CHAIN_PREFIX}|\tchain {CHAIN_PREFIX}|table inet {NATIVE_TABLE} |create {SET_PREFIX})"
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


def found(root: Path = Path("/")) -> list[Path]:
    """The saved rulesets that hold Inline's part, whatever their names."""
    places = [place for pattern in PLACES for place in root.glob(pattern)]
    search = ["grep", "-rlsIZE", "--devices=skip", DECLARATION, os.devnull, *map(str, places)]
    names = subprocess.run(search, capture_output=True, check=False, env=os.environ | {"LC_ALL": "C"}).stdout
    return sorted({Path(os.fsdecode(name)).resolve() for name in names.split(b"\0")[:-1]})


def strip(path: Path) -> bool:
    """False if the file holds nothing of Inline's. Raises OSError."""
    if not OURS.search(path.read_bytes()):
        return False
    for _ in range(MOST_WAITS):
        saved = path.read_bytes()
        time.sleep(SETTLING_SECONDS)
        if path.read_bytes() == saved:  # or else it is still being written, and its end would be lost
            write_atomically(path.resolve(), stripped(saved))
            return True
    raise OSError(0, "it keeps changing")
