"""A capture that is over before a gateway could have answered it.

A capture of a fast flood is often stopped after a few thousand packets, which is a few milliseconds. Judged
from a cold start it would show nothing stopped, although a gateway would stop nearly all of the flood that it
was cut from. So the flood guard is first shown the excerpt's unsolicited packets over and over, at their own
rate, as the kernel's samples. If that rate is no flood, this changes nothing.
"""

from collections import deque
from collections.abc import Iterator
from itertools import chain, cycle
from random import Random
from typing import NamedTuple

from inline.capture.frame import Frame
from inline.engine.events import Event
from inline.engine.floods.sampling import ADMITTED, AGAIN, FIRST
from inline.replay.kernel.kernel import SimulatedKernel
from inline.replay.unsolicited import sampled_in
from inline.rules import Rules
from inline.units import SECOND

Round = tuple[list[Frame], list[Frame]]

# Inline starts then. What it finds at its start is usual, and what a capture begins with is not.
BEFORE_ANY_CAPTURE = -60 * SECOND
LONGEST = SECOND
MOST_ROUNDS = 32  # of about 2 MiB each
FEWEST_PACKETS = 200
LEAD_IN = 2 * SECOND
SAMPLES_PER_SECOND = 1000
TICKS_PER_SECOND = 10


class Opening(NamedTuple):
    rounds: Iterator[Round]  # all of them, from the first
    excerpt: list[Frame]  # every frame, if the capture is that short, and otherwise none


def read_opening(rounds: Iterator[Round]) -> Opening:
    """Read just far enough to tell whether the capture is an excerpt."""
    taken: deque[Round] = deque()
    frames: list[Frame] = []
    for arrived, ready in rounds:
        taken.append((arrived, ready))
        frames += ready
        if len(taken) > MOST_ROUNDS or (frames and frames[-1].now - frames[0].now >= LONGEST):
            return Opening(chain(_drained(taken), rounds), [])
    return Opening(_drained(taken), frames)


def _drained(taken: deque[Round]) -> Iterator[Round]:
    """Lets go of each round as it is used."""
    while taken:
        yield taken.popleft()


def lead_in(kernel: SimulatedKernel, rules: Rules, excerpt: list[Frame]) -> list[Event]:
    """Bring the engine to where the excerpt's flood would have. Returns the events, dated at its start."""
    copies = sampled_in(excerpt, rules) if rules.floods and len(excerpt) >= FEWEST_PACKETS else []
    if len(copies) < FEWEST_PACKETS or excerpt[-1].now == excerpt[0].now:
        return []
    start = int(excerpt[0].now)
    rate = len(copies) * SECOND / int(excerpt[-1].now - start)
    weight = max(1, round(rate / SAMPLES_PER_SECOND))
    times = range(start - LEAD_IN, start, round(weight * SECOND / rate))
    engine, ticked = kernel.engine, times[0]
    # At random, since packets of different roles may take turns.
    chosen = Random(0).sample(copies, min(len(copies), len(times)))
    for at, (frame, role) in zip(times, cycle(chosen)):
        for each in (role, ADMITTED) if role in (FIRST, AGAIN) else (role,):
            engine.sample(frame.ip_data, frame.ip_start, frame.ip_end, weight, (0, 0), at, each)
        if at - ticked >= SECOND // TICKS_PER_SECOND:
            kernel.tick(ticked := at)
    kernel.tick(start)
    engine.journal.take_attack_reports(start, at_once=True)  # only the capture's own packets count
    return [event._replace(at=start) for event in engine.journal.take_events()]


def holds_a_flood(frames: list[Frame], rules: Rules) -> bool:
    """Whether `[floods]` would take the frames' traffic for an attack, if it went on."""
    kernel = SimulatedKernel(rules.but(dns=None, tcp=None))
    kernel.tick(BEFORE_ANY_CAPTURE)
    return any(event.what == "attack_started" for event in lead_in(kernel, rules, frames))
