"""Tells the fragments of honest datagrams from those that will never complete.

Fragments are sampled as they arrive, and their datagram again once it is whole. Those that complete are left
out, so that they are judged by what the host does with the datagram, as any other packet is.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.alarm import LONG_AGO, SlidingCounter
from inline.engine.floods.rates import last_second
from inline.engine.floods.sampling import LINK_MTU, Sample
from inline.engine.ttl_set import TtlSet
from inline.units import SECOND
from inline.wire.hashing import mix_address

MAX_SOURCES: Final = 8192
MEMORY: Final = 10 * SECOND
SMALLEST_MTU: Final = 576


@final
class Reassembly:
    def __init__(self, seed: u64) -> None:
        self._seed = seed
        self._sources = TtlSet("completing_sources", MAX_SOURCES, MEMORY)
        self._fragments = SlidingCounter(SECOND, 2)
        self._completed = SlidingCounter(SECOND, 2)
        self._fragment_at: i64 = LONG_AGO

    def note_whole(self, sample: Sample) -> None:
        now = sample.at
        if now - self._fragment_at < MEMORY and sample.length > SMALLEST_MTU and not sample.is_reply:
            self._sources.add(mix_address(self._seed, sample.source), now)
            if sample.length > LINK_MTU:
                self._completed.count(sample.packets, now)

    def completes(self, fragment: Sample) -> bool:
        """By its source or, where the sources are too many to sample, by most fragments doing so."""
        now = self._fragment_at = fragment.at
        if self._sources.holds(mix_address(self._seed, fragment.source), now):
            return True
        self._fragments.count(fragment.packets, now)
        return 2 * last_second(self._completed, now) >= last_second(self._fragments, now)
