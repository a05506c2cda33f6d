"""A prefix at which a UDP service seems to reflect: its ration, and what its senders make of that.

A poller that opens flow after flow looks just like a forger, until a request is dropped. A real client then
asks again, or waits for its answer. A forger cannot see which requests were dropped, or when. So it repeats
the ones that passed as well, and it goes on sending. One that knows these rules could guess, so a proof holds
only up to a rate.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import LONG_AGO
from inline.engine.floods.amplification import LEAST_REQUESTS, flows_of
from inline.engine.floods.demand import SUFFERS_UNDER, Demand, since
from inline.engine.floods.policy import Policy
from inline.engine.floods.rates import load_of
from inline.engine.floods.ration import TAKES_EFFECT, Ration
from inline.engine.floods.sampling import AGAIN, FIRST, Sample, packets_in
from inline.engine.floods.shares import FLOW, Group, group_of
from inline.engine.leases import COUNTED_EVERY
from inline.units import SECOND

REFLECTED: Final = 0.45  # bytes that a victim still gets for each one that is sent
POLLS_AT_MOST: Final = 1000  # requests a second from one prefix, that never go on
RETRIED: Final = 0.8  # of the flows that were dropped
CONTROLS: Final = 6  # flows that passed; a forger who repeats as many is caught 599 times in 600
MAX_FLOWS: Final = 4096
AT_ONCE: Final = SECOND // 25  # two samples of one packet may come in different batches
WAITING_AT_MOST: Final = 64  # clients at once
WAITS: Final = 2  # in a row


def surely_tried(requests: list[Sample]) -> float:
    """How many there were at least, without retries."""
    load = load_of([each for each in requests if each.role != AGAIN])
    return load.packets * load.certainty()


@final
class Victim:
    def __init__(self, ration: Ration) -> None:
        self.ration = ration
        self.gain = 0.0
        self.rate = 0.0  # of its requests at their highest, without retries
        self._began: i64 = LONG_AGO  # the filter, until it has been seen whether the senders wait
        self._dropped_before = 0
        self._waits = 0
        self._waiting_at: i64 = LONG_AGO
        self._seen_at: i64 = LONG_AGO
        # The first flows that meet the filter.
        self._dropped: set[Group] = set()
        self._passed: set[Group] = set()
        self._repeated: set[Group] = set()

    def is_due(self, requests: list[Sample]) -> bool:
        """Whether the last second's requests call for the filter."""
        return 2 * packets_in(since(requests, self._waiting_at)) >= LEAST_REQUESTS

    def protect(self, gain: float, requests: list[Sample], seconds: float, policy: Policy, now: i64) -> None:
        """The requests are those of the last so many seconds."""
        ration, self.gain = self.ration, max(self.gain, gain)
        self.rate = max(self.rate, surely_tried(requests) / seconds)
        budget = REFLECTED * packets_in(requests) / seconds / self.gain
        if ration.filter is None:
            self._began, self._seen_at, self._dropped_before = now, now, ration.dropped
        elif SUFFERS_UNDER * budget < ration.budget < budget / SUFFERS_UNDER:
            budget = ration.budget
        ration.hold_to(budget, requests, seconds, policy, now)

    def proves_real(self, requests: list[Sample], demand: Demand, now: i64) -> bool:
        """The requests are the prefix's part of the demand."""
        if self.rate > POLLS_AT_MOST:
            return False
        start, self._seen_at = self._seen_at + 1, now
        return self._has_waited(requests, now) or self._has_retried(since(requests, start), demand)

    def _has_waited(self, requests: list[Sample], now: i64) -> bool:
        if self._began != LONG_AGO and now - self._began >= TAKES_EFFECT + COUNTED_EVERY:
            is_quiet = (
                4 * packets_in(since(requests, now - COUNTED_EVERY)) < self.rate * COUNTED_EVERY / SECOND
            )
            if is_quiet and 0 < self.ration.dropped - self._dropped_before <= WAITING_AT_MOST:
                self._waits, self._waiting_at = self._waits + 1, now
            else:
                self._waits = 0
            self._began = LONG_AGO
        return self._waits >= WAITS

    def _has_retried(self, requests: list[Sample], demand: Demand) -> bool:
        first = {group_of(each, FLOW): each.at for each in requests if each.role == FIRST}
        at_once = [
            each for each in demand.passed if abs(each.at - first.get(group_of(each, FLOW), 0)) < AT_ONCE
        ]
        is_filtered = self.ration.filter is not None and 2 * len(at_once) < len(first)
        if is_filtered and len(self._passed) < CONTROLS and len(self._dropped) < MAX_FLOWS:
            self._passed |= flows_of(at_once) & flows_of(demand.first_answers)
            self._dropped |= set(first) - self._passed
        later = flows_of([each for each in requests if each.role != FIRST])
        self._repeated |= (later & self._dropped) | (later & self._passed)
        # One that passed may seem to come again, when a later flow takes its port.
        is_blind = len(self._passed) < CONTROLS * max(1, len(self._passed & self._repeated))
        return not is_blind and len(self._dropped & self._repeated) >= RETRIED * len(self._dropped)
