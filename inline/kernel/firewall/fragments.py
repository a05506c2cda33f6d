"""Putting the fragments' table into the kernel, keeping its filters up to date, and taking it out again."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from inline.errors import InlineError
from inline.kernel.firewall import ipset, iptables, nftables
from inline.kernel.firewall.chains import NATIVE_TABLE
from inline.kernel.firewall.filter_chains import KernelFilter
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
    """The part of `FilterWriter` for the filters that match fragments."""

    def __init__(self) -> None:
        self._written: NativeChains = {OPERATORS: [], AUTOMATIC: []}
        self._counted: dict[int, NativeRule] = {}  # by its handle, each counting rule when last read
        self._allowed: dict[str, int] = {}  # the sizes of the allow lists when they were copied

    def sync(self, filters: Sequence[KernelFilter], has_nat: bool) -> tuple[Counter[str], Counter[str]]:
        """Make these the only filters. Returns the packets and bytes that each has counted meanwhile."""
        wanted = filter_chains(filters, has_nat)
        try:
            rules = [rule for rule in _rules() if rule.chain.startswith(FILTER_PREFIX)]
        except OSError:
            rules = []
        counts = self._count(rules)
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
        return counts

    def _count(self, rules: list[NativeRule]) -> tuple[Counter[str], Counter[str]]:
        before, self._counted = self._counted, {rule.handle: rule for rule in rules if "counter" in rule.uses}
        packets, size = Counter[str](), Counter[str]()
        for handle, rule in self._counted.items():
            earlier = before.get(handle)
            if earlier is None or earlier.chain != rule.chain or earlier.packets > rule.packets:
                earlier = rule._replace(packets=0, size=0)
            packets[filter_id(rule.chain)] += rule.packets - earlier.packets
            size[filter_id(rule.chain)] += rule.size - earlier.size
        return packets, size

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
