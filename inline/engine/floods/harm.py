"""Whether traffic that nothing proves unwanted is doing harm, and whose it is.

It does harm if it fills the links, or if a service of its host begins to starve as it rises. Either way the
newest senders are limited first. A limit removes the signs of harm, so it does not end with them: one for the
links ends by the load that is offered, and one for a service is raised step by step while that stays healthy.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import FOREVER, LONG_AGO
from inline.engine.floods.matcher import Prefix
from inline.engine.floods.policy import CAPACITY_KEY, Policy
from inline.engine.floods.rates import load_of
from inline.engine.floods.sampling import Sample
from inline.engine.floods.services import Service, Services
from inline.units import SECOND

# Shares of a service's usual answers: to blame a stream, and to raise the limit of one that has done harm.
HEALTHY: Final = 0.9
WHOLLY_HEALTHY: Final = 0.99
CONFIRMED_AFTER: Final = SECOND  # of starving
DEAD_AFTER: Final = SECOND // 2  # with no answer at all
CAUSED_WITHIN: Final = 5 * SECOND  # of a rise; what starves at another time has another cause
RECOVERS_WITHIN: Final = 5 * SECOND // 2  # or else the limit is no cure, and goes
LEAST_BLAMED: Final = 0.25  # of the suspects' bytes, when a service starves
FIRST_LIMIT: Final = 0.1  # of the threshold
SAME_TIME: Final = SECOND // 2  # senders that began together are first sampled so far apart
MAX_PATIENCE: Final = 64  # times `hold`


@final
class Harm:
    def __init__(self, target: Prefix, services: Services) -> None:
        self.cause = ""  # in words, while there is a limit
        self.cutoff: i64 = FOREVER  # senders who have come or surged since then are limited
        self.for_links = 1.0  # the share of their traffic that the links have room for
        self.for_services = 1.0  # and that the host's services can bear
        self._target = target
        self._services = services
        self._starving: Service | None = None
        self._starving_since: i64 = LONG_AGO
        self._changed_at: i64 = LONG_AGO  # of `for_services`
        self._is_guilty = False  # the service has recovered under the limit
        self._is_raised = False  # and has not been lowered since
        self._patience: i64 = 1
        self._excused_until: i64 = LONG_AGO  # the last rise that proved not to be the cause

    def share(self) -> float:
        return min(self.for_links, self.for_services)

    def blames(self, sample: Sample) -> bool:
        return sample.surged_at >= self.cutoff

    def spare_links(self, suspects: list[Sample], excess: float, began: i64) -> float:
        """`excess` is in bytes a second. Returns what is left of it for older traffic elsewhere."""
        self.for_links = 1.0
        if excess <= 0 or not suspects:
            return excess
        self._blame(suspects, excess, began)
        size = self._blamed_size(suspects)
        self.for_links, self.cause = max(0.0, 1 - excess / size), f"the traffic is near {CAPACITY_KEY}"
        return excess - size

    def spare_services(
        self, suspects: list[Sample], began: i64, rose_at: i64, policy: Policy, now: i64
    ) -> None:
        is_limited = self.for_services < 1
        # A limit that has been raised out of the way is a rise too.
        rose_at = max(rose_at, self._changed_at) if self._is_raised else rose_at
        may_be_cause = now - rose_at < CAUSED_WITHIN and rose_at > self._excused_until
        if not suspects or not (is_limited or may_be_cause):
            self._starving, self.for_services, self._is_guilty, self._is_raised = None, 1.0, False, False
            return
        starved = self._find_starved(now)
        if is_limited:
            self._adjust(starved is not None, rose_at, policy, now)
        elif starved is not None:
            self._blame(suspects, LEAST_BLAMED * load_of(suspects).size, began)
            blamed = load_of([each for each in suspects if self.blames(each)])
            self.for_services = min(0.5, FIRST_LIMIT / policy.level(blamed, self._target))
            self.cause, self._changed_at = f"it starves {starved.text()}", now

    def settle(self, usual_until: i64) -> None:
        """Call after each review. No sender from before that time is ever blamed."""
        if self.share() >= 1:
            self.cause, self.cutoff = "", FOREVER
        self.cutoff = max(self.cutoff, usual_until + 1)

    def resume(self, cutoff: i64, for_services: float, cause: str, now: i64) -> None:
        self.cutoff, self.for_services, self.cause, self._changed_at = cutoff, for_services, cause, now
        self._is_guilty = for_services < 1

    def _find_starved(self, now: i64) -> Service | None:
        """One that has starved for a while, and is not simply dead."""
        service, healthy = self._starving, WHOLLY_HEALTHY if self._is_guilty else HEALTHY
        if service is None or not self._services.is_starved(service, healthy, now):
            within = self._services.within(self._target, now)
            starved = [each for each in within if self._services.is_starved(each, healthy, now)]
            self._starving = max(starved, key=lambda each: each.answered_at, default=None)
            self._starving_since = now
            return None
        if now - service.answered_at > DEAD_AFTER:
            self._starving_since = now + SECOND  # its rate will take so long to forget this
        return service if now - self._starving_since >= CONFIRMED_AFTER else None

    def _adjust(self, is_starved: bool, rose_at: i64, policy: Policy, now: i64) -> None:
        waited = now - self._changed_at
        if self._starving is None:
            self._is_guilty = True
            if waited >= self._patience * policy.hold:
                self.for_services, self._changed_at = min(1.0, 2 * self.for_services), now
                self._is_raised = True
        elif not self._is_guilty and waited >= RECOVERS_WITHIN:
            self.for_services, self._excused_until = 1.0, rose_at
        elif is_starved and self._is_raised:
            self.for_services, self._changed_at, self._is_raised = self.for_services / 2, now, False
            self._patience = min(4 * self._patience, MAX_PATIENCE)

    def _blame(self, suspects: list[Sample], size: float, began: i64) -> None:
        """The senders of the latest surge, and older ones too until they send so many bytes between them."""
        self.cutoff = min(self.cutoff, began)
        missing = size - self._blamed_size(suspects)
        if missing > 0:
            older = [each for each in suspects if not self.blames(each)]
            for sample in sorted(older, key=lambda each: each.surged_at, reverse=True):
                if missing > 0:
                    self.cutoff, missing = sample.surged_at - SAME_TIME, missing - float(sample.size)

    def _blamed_size(self, suspects: list[Sample]) -> float:
        return load_of([each for each in suspects if self.blames(each)]).size
