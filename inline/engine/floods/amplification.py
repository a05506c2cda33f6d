"""Finds the prefixes at which a UDP service is made to reflect.

Bytes alone prove nothing: a download, a call and a stream all get far more than they send. But their senders
*go on*, with packets that differ, or only keep a stream alive now and then. A forger sees no answer, so all
that it can do is to begin flow after flow, or to send one request again and again.
"""

from collections import Counter
from typing import Final, final

from mypy_extensions import i64

from inline.engine.floods.demand import since
from inline.engine.floods.rates import Load, load_of
from inline.engine.floods.sampling import AGAIN, FORTH, UNKNOWN_CONTENT, Sample, packets_in
from inline.engine.floods.shares import FLOW, PREFIX, Group, group_of
from inline.engine.floods.traffic import ENOUGH_SAMPLES
from inline.units import SECOND
from inline.wire.address import Address

LEAST_REQUESTS: Final = 100  # in a second, from one prefix
SEVERAL: Final = 4  # times the bytes. QUIC allows itself three.
FEWEST_ANSWERS: Final = 40  # samples
KEEP_ALIVES: Final = 20  # in a second, at most, in one flow
STREAM: Final = 4  # packets for each request


@final
class Exchange:
    """Between a service and one prefix, in the last second."""

    def __init__(self, requests: list[Sample], answers: list[Sample]) -> None:
        contents = Counter([each.content for each in requests])
        self.barren: list[Sample] = []  # the requests that do not go on
        going_on: list[Sample] = []
        for each in requests:
            is_new = each.content == UNKNOWN_CONTENT or contents[each.content] == 1
            (going_on if each.role == FORTH and is_new else self.barren).append(each)
        self._going_on, self._all_answers = going_on, answers
        repeating = _busy_flows(self.barren)
        streams = _busy_flows(answers) - flows_of(self.barren)
        self._answers = load_of([each for each in answers if group_of(each, FLOW) not in streams])
        if self._answers.packets > STREAM * packets_in(self.barren):
            self.barren = [
                each for each in self.barren if each.role != FORTH or group_of(each, FLOW) in repeating
            ]

    def talkers(self) -> set[Address]:
        repeating = _busy_flows(self.barren)
        return {each.source for each in self._going_on if group_of(each, FLOW) not in repeating}

    def gain(self) -> float:
        """The bytes that a request brings for each of its own, if it is answered at all."""
        return self._gain(self._answers)

    def seems_reflected(self) -> bool:
        load = load_of(self.barren)
        # Requests that were lost come again, and say nothing of how many there are.
        tries = load_of([each for each in self.barren if each.role != AGAIN])
        is_many = tries.packets * tries.certainty() >= max(LEAST_REQUESTS, packets_in(self._going_on))
        return is_many and self._answers.size > load.size and self.gain() >= SEVERAL

    def is_proven(self, now: i64) -> bool:
        """By the answers in the requests' own flows, or junk could borrow those of a real client."""
        if 6 * packets_in(since(self.barren, now - SECOND // 3)) < packets_in(self.barren):
            return False  # they have ended, and the answers may be a stream that has begun since
        flows = flows_of(self.barren) - (flows_of(self._going_on) - _busy_flows(self.barren))
        own = [each for each in self._all_answers if group_of(each, FLOW) in flows]
        return len(own) >= FEWEST_ANSWERS and self._gain(load_of(own)) >= SEVERAL

    def _gain(self, examples: Load) -> float:
        asked, answers = load_of(self.barren), self._answers
        if examples.packets == 0 or asked.packets == 0:
            return 0.0
        packets = max(1.0, answers.packets * answers.certainty() * asked.certainty() / asked.packets)
        return packets * (examples.size / examples.packets) / (asked.size / asked.packets)


def by_prefix(samples: list[Sample]) -> dict[Group, list[Sample]]:
    found: dict[Group, list[Sample]] = {}
    for sample in samples:
        found.setdefault(group_of(sample, PREFIX), []).append(sample)
    return found


def _busy_flows(samples: list[Sample]) -> set[Group]:
    flows: dict[Group, list[Sample]] = {}
    for sample in samples:
        flows.setdefault(group_of(sample, FLOW), []).append(sample)
    return {
        flow for flow, own in flows.items() if len(own) >= ENOUGH_SAMPLES and packets_in(own) > KEEP_ALIVES
    }


def flows_of(samples: list[Sample]) -> set[Group]:
    return {group_of(each, FLOW) for each in samples}
