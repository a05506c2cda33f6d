"""Creating, filling, reading and destroying Inline's ipsets, whatever they hold."""

import threading
import time
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from inline.errors import InlineError
from inline.kernel.firewall.chains import SET_PREFIX, IpSet
from inline.kernel.tools import run

HALVES = {"0.0.0.0/0": ["0.0.0.0/1", "128.0.0.0/1"], "::/0": ["::/1", "8000::/1"]}
RELEASE_TRIES = 100
RELEASE_PAUSE_SECONDS = 0.05

# Creating and refilling take several steps, and the daemon does both from more than one thread.
_changing = threading.RLock()


class Network(Protocol):
    """An ipaddress network, or anything else that prints as one."""

    @property
    def version(self) -> int: ...


class Member(NamedTuple):
    ipset: str
    member: str
    packets: int
    size: int


def existing() -> set[str]:
    return {name for name in run("ipset", "list", "-name").split() if name.startswith(SET_PREFIX)}


def restore(commands: Iterable[str]) -> str:
    """Run many commands in one process. Adding what is there, or deleting what is not, is no error."""
    script = "".join(f"{command}\n" for command in commands)
    return run("ipset", "-exist", "restore", script=script) if script else ""


def create(sets: Iterable[IpSet]) -> None:
    with _changing:
        present = existing()
        restore(f"create {name} {options}" for name, options in sets if name not in present)


def refill(ipset: IpSet, members: Iterable[str]) -> None:
    """Make these the only members, in one step: no packet meets a half-filled set."""
    spare = f"{ipset.name}-next"
    with _changing:
        create([ipset])
        leftover = [f"destroy {spare}"] if spare in existing() else []
        filling = (f"add {spare} {member}" for member in members)
        swapping = (f"swap {spare} {ipset.name}", f"destroy {spare}")
        restore([*leftover, f"create {spare} {ipset.options}", *filling, *swapping])


def read(names: Iterable[str]) -> list[Member]:
    members = []
    for words in map(str.split, restore(f"save {name}" for name in names).splitlines()):
        if words[0] == "add":
            extras = dict(zip(words[3::2], words[4::2], strict=False))
            members.append(
                Member(words[1], words[2], int(extras.get("packets", 0)), int(extras.get("bytes", 0)))
            )
    return members


def sizes() -> dict[str, int]:
    """How many members each set has, without listing them."""
    counts, name = {}, ""
    for line in run("ipset", "list", "-terse").splitlines():
        label, _, value = line.partition(": ")
        if label == "Name":
            name = value
        elif label == "Number of entries" and name.startswith(SET_PREFIX):
            counts[name] = int(value)
    return counts


def destroy(names: Iterable[str]) -> None:
    """The kernel lets go of a set some time after the last rule that used it has gone, so this waits."""
    left = set(names)
    for _ in range(RELEASE_TRIES):
        for name in sorted(left):
            try:
                run("ipset", "destroy", name)
            except InlineError as error:
                if "in use" in str(error):
                    continue
                if "does not exist" not in str(error):
                    raise
            left.remove(name)
        if not left:
            return
        time.sleep(RELEASE_PAUSE_SECONDS)
    raise InlineError(f"a rule that is not Inline's still uses the ipset {min(left)}; delete that rule first")


def written(network: Network) -> list[str]:
    """The members that stand for a network. A hash:net set refuses /0, so that goes in as its two halves."""
    text = str(network)
    return HALVES.get(text) or [text]
