"""Putting the fragments' table into the kernel, keeping its filters up to date, and taking it out again."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from inline.engine.leases import Action, Lease
from inline.errors import InlineError
from inline.kernel.enforcer import Dropped, Growth, Held
from inline.kernel.firewall import ipset, iptables, nftables
from inline.kernel.firewall.chains import NATIVE_TABLE
from inline.kernel.firewall.conntrack import uses_nat
from inline.kernel.firewall.fragment_chains import (
    AUTOMATIC,
    FILTER_PREFIX,
    OPERATORS,
    UNFINISHED,
    NativeChains,
    filter_chains,
    filter_id,
)
from inline.kernel.firewall.nftables import NativeRule
from inline.kernel.tools import run
from inline.rules import Rules

FAMILY = "inet"
OURS = f"{FAMILY} {NATIVE_TABLE}"
MAX_ALLOWED = 20_000  # of each family, copied from the allow list for the automatic filters to spare

Shape = Counter[str]  # the number of rules in each chain, other than the filters'


def install(body: str, expected: Shape | None) -> None:
    """Replace the table in one step, unless it is right already: its sets hold who the host's peers are."""
    # An empty chain, whose name tells the next daemon what the table was made from.
    mark = f"made_from_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    found = shape()
    if mark not in found or expected not in (None, found) or not found["arriving"]:
        script = f"add table {OURS}\ndelete table {OURS}\ntable {OURS} {{\n{body}\nchain {mark} {{}}\n}}\n"
        run("nft", "--file", "-", script=script)


def shape() -> Shape:
    """Empty if there is no table."""
    with suppress(OSError):
        chains = (
            chain for chain in nftables.policies(FAMILY, NATIVE_TABLE) if not chain.startswith(FILTER_PREFIX)
        )
        counts = Counter(dict.fromkeys(chains, 0))
        counts.update(rule.chain for rule in _rules() if rule.chain in counts)
        return counts
    return Counter()


def remove() -> bool:
    """False if there was no table."""
    with suppress(OSError):
        nftables.delete_table(FAMILY, NATIVE_TABLE)
        return True
    return False


def listing() -> str:
    """The table as nft prints it, without the members of its sets. Empty if there is none."""
    return run("nft", "--terse", "list", "table", FAMILY, NATIVE_TABLE) if shape() else ""


def unfinished() -> int:
    """How many fragments have come in floods in which no datagram completed."""
    with suppress(OSError):
        return sum(rule.packets for rule in nftables.native_rules(FAMILY, NATIVE_TABLE, UNFINISHED))
    return 0


def _rules() -> list[NativeRule]:
    return list(nftables.native_rules(FAMILY, NATIVE_TABLE))


class FragmentFilters:
    """Enforces the filters that match fragments."""

    def __init__(self) -> None:
        self._written: NativeChains = {OPERATORS: [], AUTOMATIC: []}
        self._growth = Growth[tuple[str, int]]()  # of each counting rule, by its chain and handle
        self._allowed: dict[str, int] = {}  # the sizes of the allow lists when they were copied
        self._has_nat: bool | None = None  # until a filter needs it known

    def fit(self, rules: Rules) -> None:
        self._has_nat = None

    def takes(self, lease: Lease) -> bool:
        return lease.action is Action.FILTER and bool(lease.match.fragments)

    def sync(self, held: Sequence[Held], now: float) -> list[Dropped]:
        if held and self._has_nat is None:
            self._has_nat = any(map(uses_nat, iptables.families()))
        if not held and not shape():
            return []
        wanted = filter_chains(held, bool(self._has_nat))
        try:
            rules = [rule for rule in _rules() if rule.chain.startswith(FILTER_PREFIX)]
        except OSError:
            rules = []
        counting = {
            (each.chain, each.handle): (each.packets, each.size) for each in rules if "counter" in each.uses
        }
        gains = self._growth.read(counting)
        found = Counter(rule.chain for rule in rules)
        is_there = found == Counter({chain: len(specs) for chain, specs in wanted.items()})
        if not is_there:
            self._allowed = {}
        lines = [*self._copy_allowed()] if wanted[AUTOMATIC] else []
        if wanted != self._written or not is_there:
            lines += _changes(found, wanted)
        if lines:
            try:
                run("nft", "--file", "-", script="".join(f"{line}\n" for line in lines))
            except InlineError as error:
                raise InlineError(f"filters for fragments cannot be written: {error}") from None
        self._written = wanted
        return [Dropped(filter_id(chain), packets, size) for (chain, _), packets, size in gains]

    def _copy_allowed(self) -> Iterator[str]:
        """nftables cannot look in an ipset."""
        sizes = ipset.sizes()
        for family in iptables.families():
            name = family.set("allow")
            if name in sizes and sizes[name] != self._allowed.get(name):
                self._allowed[name] = sizes[name]
                yield f"flush set {OURS} allow{family.version}"
                if members := [each.member for each in ipset.read([name])[:MAX_ALLOWED]]:
                    yield f"add element {OURS} allow{family.version} {{ {', '.join(members)} }}"


def _changes(found: Counter[str], wanted: NativeChains) -> Iterator[str]:
    """A filter's own chain is left alone if it is there, so that its limit and its count go on."""
    leading = (OPERATORS, AUTOMATIC)
    changed = [chain for chain in wanted if chain in leading or found[chain] != len(wanted[chain])]
    stale = [chain for chain in found if chain not in wanted]
    yield from (f"{verb} chain {OURS} {chain}" for chain in changed + stale for verb in ("add", "flush"))
    yield from (f"add rule {OURS} {chain} {spec}" for chain in changed for spec in wanted[chain])
    yield from (f"delete chain {OURS} {chain}" for chain in stale)
