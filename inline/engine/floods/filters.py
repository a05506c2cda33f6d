"""One flood's automatic filters.

At each review the chooser gets the samples that no filter covers, so a flood that changes its vector, or
whose tail the first sample missed, gets one more. A filter is lifted as soon as its own traffic no longer
deserves it. Each is leased from the kernel for a few seconds at a time. When there are too many, those that
do the same thing are merged, and only then does the one with the least to do give way.
"""

from itertools import combinations
from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import LONG_AGO
from inline.engine.floods.chooser import choose, merge, without_ports
from inline.engine.floods.conduct import Conduct, Treatment, row_for
from inline.engine.floods.filter import UNLIMITED, Filter, Match, Spared, port_of
from inline.engine.floods.matcher import Matcher, Prefix, is_within
from inline.engine.floods.policy import Policy
from inline.engine.floods.rates import Load, load_of
from inline.engine.floods.sampling import AGAIN, Sample
from inline.engine.floods.senders import Sender
from inline.engine.floods.services import Service
from inline.engine.floods.traffic import ENOUGH_SAMPLES, FEW_FLOWS, OTHER_PORTS, STEADY_SHARE, Traffic
from inline.engine.leases import Action, Leases, filter_lease
from inline.rules.filters import MAX_VALUES
from inline.rules.values import IPNetwork
from inline.units import SECOND
from inline.wire.address import address_text
from inline.wire.packet import UDP

LEASE_SECONDS: Final = 6
# Until the kernel has let go of a filter and the window has moved on, the samples still show its effect.
LINGERS: Final = 3 * SECOND // 2
# Shares of the threshold that traffic needs to deserve a filter: if nothing can want it, and if somebody may.
LEAST_UNWANTED: Final = 0.01
LEAST_DOUBTFUL: Final = 0.1
# A limit is so many times what the host answers, so that a host which can answer no more does not lift it.
ABOVE_ANSWERS: Final = 8
# A limit is rewritten when the right one is not within these shares of it.
TOO_HIGH: Final = 0.9
TOO_LOW: Final = 1.25
NO_FILTER_FITS: Final = "no filter fits it"
SEVERAL_VECTORS: Final = "several vectors"
MAX_SPARED: Final = 4096  # senders
MAX_SEEN_ONCE: Final = 1024  # of those; any forged source may be one


@final
class ActiveFilter:
    def __init__(self, filter: Filter, row: Conduct, is_wide: bool, now: i64) -> None:
        self.filter = filter
        self.row = row
        self.is_wide = is_wide  # it is for ports that are no service, and spares those that are
        self.matcher = Matcher(filter.match)
        self.since = now
        self.limited_at = now
        self.deserved_at = now
        self.lifted_at: i64 = LONG_AGO
        self.is_lifted = False
        self.meets_known = False  # the flood is theirs, so it spares no sender
        # What it has had to do in the last second.
        self.first = Load()
        self.again = Load()
        self.wanted = Load()

    def due(self) -> Load:
        load = Load()
        load.include(self.first)
        load.include(self.again)
        return load

    def note(self, sample: Sample) -> None:
        (self.again if sample.role == AGAIN else self.first).add(sample)

    def passing(self) -> int:
        """Packets a second, apart from retries that have no limit."""
        return self.filter.limit + (self.filter.retry_limit if self.filter.retry_limit < UNLIMITED else 0)

    def dropped_share(self, sample: Sample, seconds: float) -> float:
        filter, load = self.filter, self.due()
        limit = filter.limit
        if filter.retry_limit:
            limit, load = (filter.retry_limit, self.again) if sample.role == AGAIN else (limit, self.first)
        is_met = not self.is_lifted and load.packets > 0
        return max(0.0, 1 - limit * seconds / load.packets) if is_met else 0.0


@final
class Filters:
    def __init__(self, target: Prefix, leases: Leases) -> None:
        self.active: list[ActiveFilter] = []
        self.earlier: list[Sender] = []  # the senders from before the flood
        self.uncovered = Load()
        self.why_uncovered = NO_FILTER_FITS
        self._target = target
        self._leases = leases
        self._others: dict[int, Service] = {}  # the services that a wide filter spares, by their keys

    def in_force(self) -> list[ActiveFilter]:
        return [each for each in self.active if not each.is_lifted]

    def spare(self, earlier: list[Sender], others: dict[int, Service]) -> None:
        self.earlier, self._others = earlier, others
        for each in self.active:
            each.filter = each.filter._replace(spared=self._spared_by(each))

    def meeting(self, sample: Sample, treatment: Treatment | None = None) -> ActiveFilter | None:
        """The first filter that the sample meets, of those with this treatment."""
        for each in [] if sample.exemption else self.active:
            is_spared = each.is_wide and int(sample.service) in self._others
            is_spared |= sample.is_query and len(each.filter.spared.queries) > 0
            if not is_spared and treatment in (None, each.row.treatment) and each.matcher.fits(sample):
                return each
        return None

    def review(self, judged: list[tuple[Traffic, Conduct]], policy: Policy, now: i64) -> list[list[Sample]]:
        """Lift what is not deserved. Returns the samples of each kind of traffic that need a filter."""
        for each in self.active:
            each.first, each.again, each.wanted, each.meets_known = Load(), Load(), Load(), False
        uncovered = [self._share_out(traffic, row) for traffic, row in judged]
        for each in self.active[:]:
            if policy.level(each.due(), self._target) >= _least(each.row) / 2:
                each.deserved_at, each.is_lifted = now, False
            elif not each.is_lifted and not self._is_held(each, policy, now):
                self._lift(each, now)
            elif each.is_lifted and now - each.lifted_at > LINGERS:
                self.active.remove(each)
        left = [sample for samples in uncovered for sample in samples]
        exempt = [each for each in left if each.exemption]
        self.uncovered = load_of(left)
        self.why_uncovered = exempt[0].exemption if 2 * len(exempt) > len(left) else NO_FILTER_FITS
        return [[each for each in samples if not each.exemption] for samples in uncovered]

    def cover(self, samples: list[Sample], traffic: Traffic, row: Conduct, policy: Policy, now: i64) -> None:
        if len(samples) < ENOUGH_SAMPLES or policy.level(load_of(samples), self._target) < _least(row):
            return
        # What the filters so far leave of a forged flood may be just its honest part.
        if row.treatment is Treatment.DROP_FIRST_PACKETS and not row_for(traffic.part(samples)).is_attack():
            return
        examples = [each.example for each in self.earlier]
        for match in choose(samples, self._target.network, examples, traffic.honest_share()):
            if row.treatment is not Treatment.DROP:  # resolvers retry from a new port
                match = without_ports(match, policy.dns_ports)
            is_wide = traffic.kind.place == OTHER_PORTS and row.treatment is Treatment.DROP_FIRST_PACKETS
            new = ActiveFilter(self._filter(match, traffic, row, policy), row, is_wide, now)
            new.meets_known = _is_from_known(traffic, row)
            for sample in samples:
                if new.matcher.fits(sample):
                    new.note(sample)
            if policy.level(new.due(), self._target) >= _least(row) / 2:
                self._add(new, len(self.active))

    def fit(self, room: i64, policy: Policy, now: i64) -> None:
        """Leave at most so many in force."""
        while len(self.in_force()) > room:
            # Those that are in the kernel count double, so that chance does not make two change places.
            lightest = sorted(
                self.in_force(),
                key=lambda each: policy.level(each.due(), self._target) * (1 if each.since == now else 2),
            )
            is_idle = lightest[0].due().packets == 0
            if is_idle or not any(self._merge(one, other, now) for one, other in combinations(lightest, 2)):
                self._lift(lightest[0], now)
                self.active.remove(lightest[0])

    def limit_to(self, share: float, seconds: float, policy: Policy, now: i64) -> None:
        """Fit the limits that harm calls for to the traffic of the last `seconds`."""
        trickle = policy.trickle(self._target.is_network)
        for each in self.active:
            if (
                each.row.treatment is not Treatment.LIMIT
                or each.is_lifted
                or 0 < now - each.limited_at < SECOND
            ):
                continue
            first, again = each.first.packets / seconds, each.again.packets / seconds
            # Where the harm is done by flows that last, newcomers to the same port need not wait.
            is_light = first < STEADY_SHARE * again
            limit = round(2 * first + trickle if is_light else max(trickle, share * first))
            retry_limit = max(trickle, round(share * (again + first) - (first if is_light else limit)))
            before = each.passing()
            if each.since == now or not TOO_HIGH * before <= limit + retry_limit <= TOO_LOW * before:
                each.filter, each.limited_at = each.filter._replace(limit=limit, retry_limit=retry_limit), now

    def lease(self, public: IPNetwork | None, now: i64) -> None:
        for each in self.in_force():
            self._leases.ask(filter_lease(each.filter, LEASE_SECONDS, public), now)

    def lift_all(self, now: i64) -> None:
        for each in self.in_force():
            self._lift(each, now)

    def _share_out(self, traffic: Traffic, row: Conduct) -> list[Sample]:
        is_filtered = row.is_attack() and row.treatment is not Treatment.CHALLENGE
        if not is_filtered and (traffic.kind.is_known or not self.active):
            return []
        uncovered = []
        for sample in traffic.samples:
            met = self.meeting(sample, row.treatment if is_filtered else None)
            if met is not None and is_filtered:
                met.note(sample)
                met.meets_known |= _is_from_known(traffic, row)
            elif met is not None:
                met.wanted.add(sample)
            elif is_filtered:
                uncovered.append(sample)
        return uncovered

    def _is_held(self, active: ActiveFilter, policy: Policy, now: i64) -> bool:
        """What nothing can want may as well be dropped from the first packet of its next pulse."""
        is_in_the_way = policy.level(active.wanted, self._target) >= LEAST_UNWANTED
        return (
            active.row.treatment is Treatment.DROP
            and not is_in_the_way
            and now - active.deserved_at <= policy.hold
        )

    def _filter(self, match: Match, traffic: Traffic, row: Conduct, policy: Policy) -> Filter:
        vector, is_network = traffic.name(), self._target.is_network
        spared = Spared(queries=_ports_with_queries(match, traffic, policy))
        if row.treatment is Treatment.DROP:
            return Filter(match, 0, "automatic", vector, 0, spared)
        limit = policy.trickle(is_network)
        if row.treatment is not Treatment.DROP_FIRST_PACKETS:
            return Filter(match, limit, "automatic", vector, 0, spared)
        answers = traffic.answers / traffic.seconds()
        limit = min(
            max(limit, round(2 * traffic.usual), round(ABOVE_ANSWERS * answers)),
            policy.harmless_rate(is_network),
        )
        return Filter(match, limit, "automatic", vector, UNLIMITED if traffic.has_ports() else limit, spared)

    def _add(self, new: ActiveFilter, place: int) -> None:
        """A lease is known by its match, so a filter cannot share one with another that is in force."""
        match = new.filter.match
        if not any(each.filter.match == match for each in self.in_force()):
            new.filter = new.filter._replace(spared=self._spared_by(new))
            self.active.insert(place, new)
            self.active = [each for each in self.active if each is new or each.filter.match != match]

    def _merge(self, one: ActiveFilter, other: ActiveFilter, now: i64) -> bool:
        """A filter that may catch newcomers keeps to its own host, unless it spares every service."""
        row, first, second = one.row, one.filter, other.filter
        is_narrow = row.is_doubtful() and first.match.to == second.match.to
        is_alike = (other.row, other.is_wide, second.spared.queries) == (
            row,
            one.is_wide,
            first.spared.queries,
        )
        if not is_alike or not (row.treatment is Treatment.DROP or one.is_wide or is_narrow):
            return False
        match = merge(first.match, second.match, self._target.network)
        if match is None:
            return False
        reason = first.reason if first.reason == second.reason else SEVERAL_VECTORS
        both = ActiveFilter(
            first._replace(match=match, limit=max(first.limit, second.limit), reason=reason),
            row,
            one.is_wide,
            now,
        )
        place = min(self.active.index(one), self.active.index(other))
        for each in (one, other):
            both.first.include(each.first)
            both.again.include(each.again)
            both.since = min(both.since, each.since)
            self._lift(each, now)
        self._add(both, place)
        return True

    def _lift(self, active: ActiveFilter, now: i64) -> None:
        active.is_lifted, active.lifted_at = True, now
        self._leases.withdraw(Action.FILTER, active.filter.match)

    def _spared_by(self, active: ActiveFilter) -> Spared:
        match = active.filter.match
        senders = [each for each in self.earlier if active.matcher.takes(each.example.protocol)]
        if active.meets_known:
            senders = []
        elif active.row.treatment is not Treatment.DROP or match.fragments:
            senders = [each for each in senders if not each.example.is_reply]
        else:
            any_length = Matcher(match._replace(length=()))
            senders = [each for each in senders if each.is_steady() and any_length.fits(each.example)]
            # A reflection that began softly has made its reflectors known, but there are many of them.
            senders = senders if len(senders) <= FEW_FLOWS else []
        steady = [each for each in senders if each.is_steady()][:MAX_SPARED]
        once = [each for each in senders if not each.is_steady()][: max(0, MAX_SEEN_ONCE - len(steady))]
        services = [
            each for each in self._others.values() if active.is_wide and active.matcher.takes(each.protocol)
        ]
        return Spared(
            tuple(sorted({address_text(each.example.source) for each in steady + once})),
            tuple(
                sorted(
                    [
                        (address_text(each.address), port_of(match, each.protocol, each.port))
                        for each in services
                    ]
                )
            ),
            self._target.gaps is not None,
            active.filter.spared.queries,
        )


def _ports_with_queries(match: Match, traffic: Traffic, policy: Policy) -> tuple[int, ...]:
    """The DNS ports at which the match could catch queries that are no part of the traffic."""
    first = traffic.samples[0]
    if (
        match.protocol != UDP
        or match.fragments
        or first.is_query
        or (first.is_reply and not first.is_response)
    ):
        return ()
    return tuple([port for port in policy.dns_ports if is_within(match.ports, port)][:MAX_VALUES])


def _is_from_known(traffic: Traffic, row: Conduct) -> bool:
    return traffic.kind.is_known and row.treatment is Treatment.TRICKLE


def _least(row: Conduct) -> float:
    return LEAST_UNWANTED if row.treatment is Treatment.DROP else LEAST_DOUBTFUL
