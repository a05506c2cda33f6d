"""Creating, filling, reading and destroying Inline's ipsets, whatever they hold."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, Protocol

from inline.errors import InlineError
from inline.kernel.firewall.chains import SET_PREFIX, IpSet
from inline.kernel.netlink import (
    DUMP,
    Attributes,
    ask_netfilter,
    attribute,
    attributes_of,
    netfilter_message,
    text_attribute,
    text_of,
)
from inline.kernel.tools import LeftoverError, diagnose, run

HALVES = {"0.0.0.0/0": ["0.0.0.0/1", "128.0.0.0/1"], "::/0": ["::/1", "8000::/1"]}
RELEASE_TRIES = 100
RELEASE_PAUSE_SECONDS = 0.05
SWAP_PAUSE_SECONDS = 0.02

# ipset's netlink protocol: a command, its attributes, and those of a set's header.
LIST, PROTOCOL_VERSION, HEADERS_ONLY, BIG_ENDIAN = 0x607, 6, 0x4, 0x4000
PROTOCOL, NAME, FLAGS, HEADER, ENTRIES = 1, 2, 6, 7, 8
MEMBERS = 24

# Creating and refilling take several steps, and the daemon does both from more than one thread.
_changing = threading.RLock()


class SetNetwork(Protocol):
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
    """A set that is there keeps its members, and is taken to be right: a new shape needs a new name."""
    with _changing:
        present = sizes()
        restore(f"create {name} {options}" for name, options in sets if name not in present)


def refill(ipset: IpSet, members: Iterable[str]) -> None:
    """Make these the only members, in one step: no packet meets a half-filled set."""
    with _changing:
        create([ipset])
        spare = f"{ipset.name}-next"
        leftover = [f"destroy {spare}"] if spare in existing() else []
        filling = (f"add {spare} {member}" for member in members)
        restore([*leftover, f"create {spare} {ipset.options}", *filling, f"swap {spare} {ipset.name}"])
        # Kernels from before December 2023 crash if a set is destroyed while a packet is still inside it.
        time.sleep(SWAP_PAUSE_SECONDS)
        restore([f"destroy {spare}"])


def read(names: Iterable[str]) -> list[Member]:
    members = []
    for words in map(str.split, restore(f"save {name}" for name in names).splitlines()):
        if words[0] == "add":
            extras = dict(zip(words[3::2], words[4::2], strict=False))
            members.append(
                Member(words[1], words[2], int(extras.get("packets", 0)), int(extras.get("bytes", 0)))
            )
    return members


def sizes(only: str = "") -> dict[str, int]:
    """How many members each of Inline's sets has. The daemon asks often, so this runs no program."""
    found, which = {}, text_attribute(NAME, only) if only else b""
    for answer in _list(which + attribute(FLAGS | BIG_ENDIAN, HEADERS_ONLY.to_bytes(4))):
        if (name := text_of(answer.get(NAME, b""))).startswith(SET_PREFIX) and HEADER in answer:
            found[name] = int.from_bytes(attributes_of(answer[HEADER]).get(MEMBERS, b""))
    return found


def is_empty(name: str) -> bool:
    """Or gone. Much cheaper than all the `sizes`, for which the kernel walks every bucket of every set."""
    with suppress(InlineError):
        return not sizes(name)[name]
    return not sizes().get(name)


def fingerprint(name: str) -> bytes:
    """Changes whenever the members of a set without timeouts or counters do."""
    return b"".join(answer.get(ENTRIES, b"") for answer in _list(text_attribute(NAME, name)))


def _list(which: bytes) -> list[Attributes]:
    request = netfilter_message(LIST, DUMP, 0, attribute(PROTOCOL, bytes([PROTOCOL_VERSION])) + which)
    try:
        return [answer for _, answer in ask_netfilter(request)]
    except OSError as error:
        raise InlineError(diagnose("ipset", str(error))) from None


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
    restore(f"flush {name}" for name in left)
    raise LeftoverError(
        f"a rule that is not Inline's still uses the ipset {min(left)}; delete that rule first"
    )


def written(network: SetNetwork | str) -> list[str]:
    """The members that stand for a network. A hash:net set refuses /0, so that goes in as its two halves."""
    text = str(network)
    return HALVES.get(text) or [text]
