"""Timers in the kernel, by which a rule lapses even if Inline is dead.

A timer is a set that holds every address until its time is up. `-m time` would need no set, but RHEL's kernel
lacks it, and it follows the wall clock.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from inline.kernel.firewall import ipset
from inline.kernel.firewall.address_sets import timeout_of
from inline.kernel.firewall.chains import SET_PREFIX, Family

STEM = "until-"
PREFIX = SET_PREFIX + STEM
EVERYTHING = {4: "0.0.0.0/0", 6: "::/0"}


def running(family: Family, name: str) -> str:
    """The match that fits every packet until that timer ends."""
    return family.member(f"{STEM}{name}-", "dst")


class Timers:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._ends: dict[str, float] | None = None  # by the name of the set; None until the kernel is known

    @contextmanager
    def only(self, ends: Mapping[str, float], now: float) -> Iterator[None]:
        """Set these timers before the body writes the rules that use them, and then take away all others."""
        family, known = self._family, self._ends or {}
        sets = {family.set(f"{STEM}{name}-"): end for name, end in ends.items()}
        for name, end in sets.items():
            # An empty one has been flushed, or has reached the kernel's longest timeout.
            if known.get(name) != end or (end > now + 1 and ipset.is_empty(name)):
                halves = ipset.written(EVERYTHING[family.version]) if end > now else []
                ipset.restore(
                    [
                        f"create {name} hash:net family {family.ipset_name} hashsize 64 timeout 0",
                        *(f"add {name} {half} timeout {timeout_of(end - now)}" for half in halves),
                    ]
                )
        yield
        if self._ends is None or known.keys() - sets.keys():
            timers = (name for name in ipset.existing() - sets.keys() if name.startswith(PREFIX))
            ipset.destroy(name for name in timers if name.endswith(str(family.version)))
        self._ends = sets
