"""Static lists and run-time decisions, looked up by address, site and session. No I/O and no clock."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from inline.decisions.model import GATE_ONLY, Decision, DecisionType
from inline.decisions.nat64 import Translations
from inline.decisions.prefix import Prefix
from inline.decisions.static_lists import StaticLists, for_host
from inline.rules import Rules

Source = Literal["site", "global", "runtime"]


class Ruling(NamedTuple):
    type: DecisionType
    source: Source
    decision: Decision | None = None  # when the source is "runtime"


class DecisionIndex:
    """Holds what it is given. A `DecisionTable` bounds that, and removes what has expired."""

    def __init__(self, rules: Rules) -> None:
        self._by_subject: dict[Prefix | str, tuple[Decision, ...]] = {}
        # How many subjects have each prefix length, so that a look-up tries only the lengths in use.
        self._lengths: dict[int, Counter[int]] = {4: Counter(), 6: Counter()}
        self.counts: Counter[DecisionType] = Counter()
        self.apply(rules)

    def apply(self, rules: Rules) -> None:
        self.translations = Translations(rules)
        self.global_lists = StaticLists(rules.decisions)
        self.site_lists: dict[str, StaticLists] = {}
        for site in rules.decisions.site:
            self.site_lists |= dict.fromkeys(site.names, StaticLists(site))

    def use_lists_of(self, other: "DecisionIndex") -> None:
        """Like `apply`, with the slow part done elsewhere."""
        self.global_lists, self.site_lists = other.global_lists, other.site_lists
        self.translations = other.translations

    def __len__(self) -> int:
        return self.counts.total()

    def __iter__(self) -> Iterator[Decision]:
        """Over a copy, so that a thread can walk it while decisions come and go."""
        return (decision for held in list(self._by_subject.values()) for decision in held)

    def add(self, decision: Decision) -> None:
        """Replaces the decision with the same key."""
        self.remove(decision)
        address = decision.address
        held = self._by_subject.get(address or decision.session, ())
        if address and not held:
            self._lengths[address.version][address.length] += 1
        self._by_subject[address or decision.session] = (*held, decision)
        self.counts[decision.type] += 1

    def remove(self, decision: Decision) -> Decision | None:
        """Takes out the decision with the same key, and returns it."""
        address, subject = decision.address, decision.address or decision.session
        held, site = self._by_subject.get(subject, ()), decision.site
        # The site is compared first because it is quicker, and one address may have thousands.
        same = held and [each for each in held if each.site == site and each.key == decision.key]
        if not same:
            return None
        [found] = same
        self.counts[found.type] -= 1
        if len(held) > 1:
            self._by_subject[subject] = tuple(each for each in held if each is not found)
            return found
        del self._by_subject[subject]
        if address:
            lengths = self._lengths[address.version]
            lengths[address.length] -= 1
            if not lengths[address.length]:
                del lengths[address.length]
        return found

    def exactly(self, subject: Prefix | str, now: float) -> list[Decision]:
        """The decisions in force for just this network, or for this session id."""
        return [each for each in self._by_subject.get(subject, ()) if each.expires > now]

    def about(self, address: Prefix, now: float) -> list[Decision]:
        """The decisions in force that cover the address, on any site, and in either of NAT64's spellings."""
        found = self._covering(address, 0, now)
        for inner in self.translations.inner(address):
            found += self._covering(inner, 0, now)
        if self._lengths[6]:
            for outer in self.translations.outer(address):
                # A decision about the translator's whole prefix, or more, names no IPv4 client.
                found += self._covering(outer, outer.length - address.length + 1, now)
        return found

    def _covering(self, address: Prefix, shortest: int, now: float) -> list[Decision]:
        return [
            decision
            for length in self._lengths[address.version]
            if shortest <= length <= address.length
            for decision in self._by_subject.get(address.widened(length), ())
            if decision.expires > now
        ]

    def is_allowed(self, address: Prefix, site: str, now: float, *, in_kernel: bool = False) -> bool:
        """Whether an operator has allowed all of it, everywhere or on this site."""
        lists = for_host(self.site_lists, site)
        return (
            any(map(self.global_lists.allowed.covers, [address, *self.translations.inner(address)]))
            or (lists is not None and lists.allowed.covers(address))
            or any(
                each.overrules and (each.for_packets if in_kernel else each.applies_on(site))
                for each in self.about(address, now)
            )
        )

    def ruling(
        self,
        address: Prefix,
        site: str,
        session: str,
        now: float,
        heeds: Callable[[Decision], bool] | None = None,
    ) -> Ruling | None:
        """What decides a web request, passwords and User-Agent lists aside.

        The site's lists come first, then the global ones, then the harshest run-time decision.
        But a run-time denial comes before a static challenge, unless the address is allowed.
        A decision for which `heeds` is false is passed over.
        """
        held = self.about(address, now) + self.exactly(session, now) if self._by_subject else []
        site_lists = for_host(self.site_lists, site)
        if not held:  # as for nearly every request
            return _listed(site_lists, "site", address, held) or _listed(
                self.global_lists, "global", address, held
            )
        decisions = [each for each in held if each.applies_on(site) and (heeds is None or heeds(each))]
        of_site = [each for each in decisions if each.site not in ("", GATE_ONLY)]
        for_site = _listed(site_lists, "site", address, of_site)
        for_all = _listed(self.global_lists, "global", address, [d for d in decisions if d not in of_site])
        listed = for_site or for_all
        if not decisions or (listed and listed.type is not DecisionType.CHALLENGE):
            return listed
        if for_all and for_all.type is DecisionType.ALLOW:
            return listed
        harshest = max(decisions, key=lambda each: (each.type.severity, each.expires))
        return listed if listed and not harshest.type.refuses else Ruling(harshest.type, "runtime", harshest)


def _listed(
    lists: StaticLists | None, source: Source, address: Prefix, decisions: list[Decision]
) -> Ruling | None:
    """What one scope's lists say. An operator's run-time allow lifts whatever else they hold."""
    kind = lists.type_of(address) if lists else None
    if kind is not DecisionType.ALLOW:
        for decision in decisions:
            if decision.overrules:
                return Ruling(decision.type, "runtime", decision)
    return Ruling(kind, source) if kind else None
