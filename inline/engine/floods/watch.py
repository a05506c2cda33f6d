"""Decides whether one busy UDP service needs a ration, and keeps those that it has.

When it is asked far more than usual and seems to answer less, the kernel is asked to sample it closely. If it
proves to be behind, its requests are held to a `Budget`. A prefix at which it is made to reflect gets a
ration of its own, small enough to undo the gain. A ration goes when less is offered than it would pass.
"""

from ipaddress import ip_network
from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import LONG_AGO
from inline.engine.events import Saved
from inline.engine.floods.amplification import LEAST_REQUESTS, Exchange, by_prefix
from inline.engine.floods.budget import Budget
from inline.engine.floods.demand import SUFFERS_UNDER, Demand, Reading, since
from inline.engine.floods.filters import LEASE_SECONDS, MAX_SEEN_ONCE, MAX_SPARED
from inline.engine.floods.flood import ONSET_ERROR, WINDOW, Learned
from inline.engine.floods.policy import Policy
from inline.engine.floods.ration import TAKES_EFFECT, LeadIn, Ration
from inline.engine.floods.sampling import AGAIN, Sample, onset, packets_in
from inline.engine.floods.services import Service
from inline.engine.floods.shares import PREFIX, Group, group_of
from inline.engine.floods.targets import target_of
from inline.engine.floods.traffic import ENOUGH_SAMPLES
from inline.engine.floods.victim import POLLS_AT_MOST, Victim, surely_tried
from inline.engine.guard import Context
from inline.engine.leases import Action, Lease, service_match
from inline.units import SECOND
from inline.wire.address import Address, address_text, full_length, is_ipv4, prefix_text
from inline.wire.packet import UDP

REQUEST_FLOOD: Final = "UDP request flood"
AMPLIFICATION: Final = "UDP amplification"
NO_ATTACK: Final = "it was no attack: the senders reacted to drops as only real clients can"
SAVED_RATION: Final = "ration"  # by the address's halves and the port
MAX_WATCHED: Final = 32
REVIEWS_APART: Final = SECOND // 6
SURGE: Final = 2  # times the usual rate
# The second half of a reading, against the whole. One that a rise divides understates the capacity.
STILL_RISING: Final = 1.08
CONFIRMED_AFTER: Final = 6 * SECOND // 10
SHORTEST_READING: Final = 3 * SECOND // 10
# A look ends sooner if the service keeps up. One that finds nothing is followed by a rest, which doubles.
LOOK: Final = 3 * SECOND
LONGEST_REST: Final = 30 * SECOND
# So is a ration that cures nothing, or pulses of junk could bring it back again and again.
LONGEST_DOUBT: Final = 120 * SECOND
MAX_POLLERS: Final = 16
PROVEN_FOR: Final = 86_400 * SECOND


@final
class Watch:
    def __init__(self, service: Service, is_dns: bool, learned: Learned, context: Context) -> None:
        self.service = service
        self.demand = Demand(service, not is_dns)
        self.match = service_match(service.address, UDP, service.port)
        self.ration: Ration | None = None
        self.victims: dict[Group, Victim] = {}
        self.is_dns = is_dns
        self._senders = learned.senders
        self._context = context
        self._budget = Budget()
        self._lead_in = LeadIn()
        self._began: i64 = LONG_AGO  # the surge
        self._surged_to = 0
        self._known: set[Address] = set()
        self._watched_at: i64 = LONG_AGO
        self._looks_until: i64 = LONG_AGO
        self._rest: i64 = 0
        self._looked_at_load = 0
        self._suspected_at: i64 = LONG_AGO  # of reflecting
        self._doubt: i64 = 0
        self._doubts_until: i64 = LONG_AGO
        self._saved_at: i64 = LONG_AGO

    def rations(self) -> list[Ration]:
        return [each.ration for each in self.victims.values()] + (
            [] if self.ration is None else [self.ration]
        )

    def review(self, policy: Policy, room: int, usual_until: i64, now: i64) -> int:
        """There is `room` for so many more victims. Returns how many had none."""
        unprotected = 0 if self.is_dns else self._review_victims(policy, room, usual_until, now)
        requests = self.demand.requests
        if self.victims:
            requests = [each for each in requests if group_of(each, PREFIX) not in self.victims]
        if self.ration is None:
            self._look(requests, policy, now)
        if self.ration is not None:
            self._keep_to_budget(self.ration, requests, policy, now)
        self.service.is_rationed = self.ration is not None and self.ration.filter is not None
        is_limited = any(each.filter is not None for each in self.rations())
        # What one look has found harmless may become usual.
        self.service.is_unusual = is_limited or (now < self._looks_until and self._rest <= SECOND)
        self._sample_closely(is_limited or now < max(self._looks_until, self._suspected_at + WINDOW), now)
        return unprotected

    def resume(self, saved: Saved, now: i64) -> None:
        began, packets = saved.values
        self._begin_surge(min(began, now))
        self._budget.packets = self._budget.capacity = float(packets)
        self._budget.changed_at = now + WINDOW
        self.ration = self._open_ration()
        self.ration.alarm.busy_at = now

    def end(self, now: i64) -> None:
        for each in self.rations():
            each.end("[floods] is off", now)
        self.service.is_rationed = self.service.is_unusual = False
        self._sample_closely(False, now)

    def _look(self, requests: list[Sample], policy: Policy, now: i64) -> None:
        demand, load = self.demand, packets_in(requests)
        if not self._is_surge(float(load), now):
            self._lead_in.parts.clear()
            if not self.victims:
                self._began, self._looks_until, self._rest = LONG_AGO, LONG_AGO, 0
            return
        self._note_surge(requests, now)
        self._lead_in.note(requests, self.service.usual_load(now), self._began, now)
        if now >= self._looks_until:
            is_rested = now >= self._looks_until + self._rest or load > SURGE * self._looked_at_load
            if is_rested and now >= self._doubts_until and demand.seems_short(now):
                self._looks_until, self._looked_at_load = now + LOOK, load
                self._rest = min(max(2 * self._rest, SECOND), LONGEST_REST)
        elif (reading := self._shortfall(policy, now)) is not None:
            self._budget.cut(reading, self._tries(requests, now), now)
            self.ration, self._rest, self._looks_until = self._open_ration(), 0, LONG_AGO
            self.ration.begin_with(self._lead_in, now)
        elif self.service.is_watched and now - self._watched_at >= WINDOW and demand.keeps_up(now):
            self._looks_until = now

    def _shortfall(self, policy: Policy, now: i64) -> Reading | None:
        """If the service is behind, the reading that best shows its capacity."""
        demand = self.demand
        start = max(demand.passed[0].at, now - WINDOW) if demand.passed else now
        if now - start < CONFIRMED_AFTER or demand.has_paused(start, now):
            return None
        if self.is_dns and policy.has_dns and demand.is_denying():
            return None
        whole, last = (
            demand.read(self._known, start, now),
            demand.read(self._known, now - SHORTEST_READING, now),
        )
        is_short = all(self._budget.is_short(each, SUFFERS_UNDER) for each in (whole, last))
        # A filter may be keeping the surge from it already.
        if not (is_short and whole.is_witnessed and self._is_surge(last.passed, now)):
            return None
        late = demand.read(self._known, now - CONFIRMED_AFTER, now)
        if last.passed > STILL_RISING * late.passed:
            return None
        return last if last.share.is_under(SUFFERS_UNDER * late.share.value) else late

    def _is_surge(self, rate: float, now: i64) -> bool:
        return rate >= max(float(LEAST_REQUESTS), SURGE * self.service.usual_load(now))

    def _keep_to_budget(self, ration: Ration, requests: list[Sample], policy: Policy, now: i64) -> None:
        budget, demand = self._budget, self.demand
        start = max(budget.changed_at + TAKES_EFFECT, self._watched_at + TAKES_EFFECT, now - WINDOW)
        if (
            ration.filter is not None
            and not self._context.drops_arrive  # a recording cannot show what a budget would have done
            and now - start >= SHORTEST_READING
            and not demand.has_paused(start, now)
        ):
            budget.adjust(demand.read(self._known, start, now), self._tries(requests, now), now)
        requests, seconds = self._latest(requests, now)
        offered = packets_in(requests) / seconds
        if budget.is_futile:
            self._doubt = min(max(2 * self._doubt, LOOK), LONGEST_DOUBT)
            self._doubts_until = now + self._doubt
            self._close(ration, "the ration cured nothing, so the service was ignoring those requests", now)
        elif offered > budget.packets * (1 if ration.filter is not None else 1 / SUFFERS_UNDER):
            ration.hold_to(budget.packets, requests, seconds, policy, now, self.service.usual_load(now))
            heavy = ration.division.heavy_text()
            if offered > budget.capacity / SUFFERS_UNDER or not ration.counter.detail:
                ration.describe(
                    f"it is asked {offered:,.0f} times a second and answers about {budget.capacity:,.0f},"
                    " so known senders and retries go first,"
                    f" and the excess is taken from {heavy or 'first packets'}",
                    now,
                )
            self.service.show_as("rationed", now)
            self._save(LEASE_SECONDS, now)
        elif ration.alarm.is_held(policy.hold, now):
            ration.lift()
        else:
            self._close(ration, "the service keeps up again", now)

    def _close(self, ration: Ration, detail: str, now: i64) -> None:
        ration.end(detail, now)
        self.ration, self._budget = None, Budget()
        self._save(0, now)

    def _review_victims(self, policy: Policy, room: int, usual_until: i64, now: i64) -> int:
        demand, unprotected = self.demand, 0
        busy = {
            prefix: own
            for prefix, own in by_prefix(demand.requests).items()
            if len(own) >= ENOUGH_SAMPLES and 2 * packets_in(own) >= LEAST_REQUESTS
        }
        answers = by_prefix(demand.answers) if busy else {}
        self._release_pollers(now)
        for prefix in sorted(busy, key=lambda each: packets_in(busy[each]), reverse=True):
            exchange = Exchange(busy[prefix], answers.get(prefix, []))
            if prefix not in self.victims:
                if not exchange.seems_reflected() or self._is_poller(prefix, exchange, usual_until, now):
                    continue
                self._suspected_at = now
                if not exchange.is_proven(now):
                    continue
                if room <= 0:
                    unprotected += 1
                    continue
                self._open_victim(prefix, exchange, now)
                room -= 1
            if self.victims[prefix].is_due(exchange.barren):
                self._protect(prefix, exchange, policy, now)
        for prefix, victim in list(self.victims.items()):
            if victim.ration.alarm.busy_at < now:
                victim.ration.lift()
            if not victim.ration.alarm.is_held(policy.hold, now):
                self.victims.pop(prefix).ration.end("the forged requests have stopped", now)
        return unprotected

    def _release_pollers(self, now: i64) -> None:
        pollers = self.service.pollers
        requests = by_prefix(self.demand.requests if self.victims else [])
        for prefix, victim in list(self.victims.items()):
            if victim.proves_real(requests.get(prefix, []), self.demand, now):
                victim.ration.describe(NO_ATTACK, now)
                self.victims.pop(prefix).ration.end(NO_ATTACK, now)
                pollers.pop(prefix.address, None)
                pollers[prefix.address] = victim.rate, now
                if len(pollers) > MAX_POLLERS:
                    del pollers[next(iter(pollers))]

    def _is_poller(self, prefix: Group, exchange: Exchange, until: i64, now: i64) -> bool:
        """Whether it has proved itself real at about this rate, or has sent so since that time."""
        requests = exchange.barren
        rate, proven_at = self.service.pollers.get(prefix.address, (0.0, 0))
        if now - proven_at < PROVEN_FOR and surely_tried(requests) <= min(SURGE * rate, POLLS_AT_MOST):
            return True
        for each in requests:
            self._senders.describe(each)
        standing = (
            requests if now - WINDOW < until else [each for each in requests if each.surged_at <= until]
        )
        return packets_in(requests) < min(2 * packets_in(standing), POLLS_AT_MOST)

    def _open_victim(self, prefix: Group, exchange: Exchange, now: i64) -> None:
        self._note_surge(exchange.barren, now)
        name = prefix_text(prefix.address, prefix.length)
        match = self.match._replace(source=ip_network(name))
        self.victims[prefix] = Victim(Ration(match, AMPLIFICATION, name, set(), self._context))

    def _protect(self, prefix: Group, exchange: Exchange, policy: Policy, now: i64) -> None:
        victim, (requests, seconds) = self.victims[prefix], self._latest(exchange.barren, now)
        network = target_of(prefix.address, prefix.length)
        victim.ration.known = {each for each in self._known if network.holds(each)} | exchange.talkers()
        victim.protect(exchange.gain(), requests, seconds, policy, now)
        victim.ration.describe(
            f"{self.service.text()} answers with {victim.gain:,.0f} times the bytes, to requests that never"
            " go on, so only a few of this prefix's pass",
            now,
        )
        self.service.show_as("rationed", now)

    def _open_ration(self) -> Ration:
        host, port = address_text(self.service.address), self.service.port
        target = f"{host}:{port}" if is_ipv4(self.service.address) else f"[{host}]:{port}"
        return Ration(self.match, REQUEST_FLOOD, target, self._known, self._context)

    def _note_surge(self, requests: list[Sample], now: i64) -> None:
        """One surge may come on top of another, whose senders are then the known ones."""
        load = packets_in(requests)
        if self._began == LONG_AGO or (self.ration is None and load > SURGE * self._surged_to):
            self._surged_to, self._rest = load, 0
            self._begin_surge(onset(requests, float(load), now))

    def _begin_surge(self, began: i64) -> None:
        host = target_of(self.service.address, full_length(self.service.address))
        senders = [
            each for each in self._senders.before(began - ONSET_ERROR, host) if each.example.protocol == UDP
        ]
        steady = [each for each in senders if each.is_steady()][:MAX_SPARED]
        once = [each for each in senders if not each.is_steady()][: max(0, MAX_SEEN_ONCE - len(steady))]
        self._began, self._known = began, {each.example.source for each in steady + once}

    def _latest(self, requests: list[Sample], now: i64) -> tuple[list[Sample], float]:
        """Those of the surge, and of the close sample if it has enough; and how many seconds they span."""
        start = max(self._began, requests[0].at if requests else LONG_AGO, now - WINDOW)
        if self.service.is_watched and now - self._watched_at >= CONFIRMED_AFTER:
            start = max(start, self._watched_at)
        start = min(start, now - REVIEWS_APART)
        return since(requests, start), float(now - start) / SECOND

    def _tries(self, requests: list[Sample], now: i64) -> float:
        latest, seconds = self._latest(requests, now)
        return packets_in([each for each in latest if each.role != AGAIN]) / seconds

    def _sample_closely(self, is_wanted: bool, now: i64) -> None:
        leases = self._context.leases
        if is_wanted:
            self._watched_at = self._watched_at if self.service.is_watched else now
            leases.ask(Lease(Action.WATCH_SERVICE, self.match, LEASE_SECONDS), now, None, MAX_WATCHED)
        elif self.service.is_watched:
            leases.withdraw(Action.WATCH_SERVICE, self.match)
        self.service.is_watched = is_wanted

    def _save(self, seconds: int, now: i64) -> None:
        if not seconds or now - self._saved_at >= SECOND:
            self._saved_at, address = now, self.service.address
            key = int(address[0]), int(address[1]), int(self.service.port)
            values = int(self._began), round(self._budget.packets)
            self._context.journal.save(Saved(SAVED_RATION, key, seconds, values))
