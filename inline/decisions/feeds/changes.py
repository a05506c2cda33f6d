"""What a fresh copy of a feed changes, and whether it can be believed. No I/O and no clock."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from inline.decisions.model import FEED_PREFIX, GATE_ONLY, Decision, DecisionType, Key
from inline.decisions.prefix import Prefix
from inline.decisions.record import Record
from inline.decisions.safeguards import Safeguards
from inline.errors import InlineError
from inline.rules.decisions import FeedRules

# A list may grow or shrink by this factor from one download to the next, and by so many entries besides.
MOST_GROWTH, MOST_SHRINKAGE, SLACK = 5, 10, 200
# It may come to cover this many times the addresses, or any share of the Internet that is still small.
MOST_WIDENING = 16
SMALL_SHARE = {4: 2**-8, 6: 2**-16}
LARGEST_ALLOWED_SHARE = {4: 2**-4, 6: 2**-12}


class Update(NamedTuple):
    new: list[Decision]  # or due for renewal
    gone: list[Key]
    entries: int
    skipped: list[str]  # each names an entry, and the harm that it would do


def template_of(feed: FeedRules, now: float) -> Decision:
    """All of a feed's decision but its address and its reason."""
    site = GATE_ONLY if feed.gate_only else ""
    return Decision.make(
        "::", feed.type, now=now, seconds=feed.duration, origin=FEED_PREFIX + feed.name, site=site
    )


def unwanted(feeds: Iterable[FeedRules], records: Iterable[Record], now: float) -> list[Key]:
    """The decisions of feeds that the rules no longer have, or that they now ask something else of."""
    terms = {template_of(feed, now).key[1:] for feed in feeds}
    decisions = (record.decision for record in records if record.decision.is_from_feed)
    return [decision.key for decision in decisions if decision.key[1:] not in terms]


def update_of(
    template: Decision,
    listed: Mapping[Prefix, str],
    records: Iterable[Record],
    safeguards: Safeguards,
    room: int,
    *,
    expect_change: bool,
) -> Update:
    """Raises InlineError if the list is better not taken."""
    now, lifetime = template.created, template.expires - template.created
    held = {
        record.decision.address: record for record in records if record.decision.origin == template.origin
    }
    wanted, new, skipped = set(), [], []
    for address, reason in listed.items():
        decision = Decision(address, template.type, template.expires, template.origin, reason, *template[5:])
        if safeguards.harm(decision):
            skipped.append(f"{address}, which {safeguards.explain(decision)}")
            continue
        wanted.add(address)
        record = held.get(address)
        # Renewing only in the second half of their life spares the store and the kernel a long list's rows.
        if not (
            record and record.in_force(now) and lifetime / 2 < record.decision.expires - now <= lifetime + 2
        ):
            new.append(decision)
    if template.type is DecisionType.ALLOW:
        _check_allow(wanted)
    old = [address for address, record in held.items() if address and record.in_force(now)]
    if old and not expect_change:
        _check_change(old, wanted, template.origin)
    if len(wanted) - len(held) > room:
        raise InlineError(f"there is no room for its {len(wanted):,} entries beside the other decisions")
    gone = [record.decision.key for address, record in held.items() if address not in wanted]
    return Update(new, gone, len(wanted), skipped)


def _check_allow(networks: Collection[Prefix]) -> None:
    for version, share in _shares(networks).items():
        if share > LARGEST_ALLOWED_SHARE[version]:
            raise InlineError(f"the list would allow {share:.2%} of all IPv{version} addresses")


def _check_change(old: Collection[Prefix], new: Collection[Prefix], origin: str) -> None:
    advice = f"if that is right, run `inline decisions delete --origin {origin}` and `inline reload`"
    if len(new) > MOST_GROWTH * len(old) + SLACK or len(old) > MOST_SHRINKAGE * len(new) + SLACK or not new:
        raise InlineError(f"the list went from {len(old):,} entries to {len(new):,}; {advice}")
    before = _shares(old)
    for version, share in _shares(new).items():
        if share > max(MOST_WIDENING * before[version], SMALL_SHARE[version]):
            raise InlineError(f"the list suddenly covers {share:.2%} of all IPv{version} addresses; {advice}")


def _shares(networks: Iterable[Prefix]) -> dict[int, float]:
    shares = {4: 0.0, 6: 0.0}
    for network in networks:
        shares[network.version] += 2.0**-network.length
    return shares
