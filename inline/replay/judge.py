"""The frame loop: every frame gets an outcome, and is counted."""

from collections.abc import Iterator
from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from inline.capture.frame import DUPLICATE, KINDS, Frame
from inline.engine.engine import Engine
from inline.engine.events import Event
from inline.engine.outcome import ACCEPTED, DROP, OUTCOMES, SLIP, Outcome
from inline.engine.table import column
from inline.replay.attacks import AttackList
from inline.replay.counts import Counts
from inline.replay.excerpt import BEFORE_ANY_CAPTURE, Round, lead_in, read_opening
from inline.replay.handshakes import Handshakes, drops_syn
from inline.replay.kernel.kernel import SimulatedKernel
from inline.replay.servers import ServerFinder, choose_layer
from inline.rules import Rules
from inline.rules.values import IPNetwork
from inline.units import SECOND
from inline.wire.packet import TCP, Packet

TICK_NS: Final = SECOND // 10
SETTLING_NS: Final = 120 * SECOND  # the rest of a longer silence is one tick
MAX_EVENTS: Final = 10_000


@mypyc_attr(allow_interpreted_subclasses=True)
class Observer:
    """Watches a replay. `packet` is reused, so copy whatever should outlive a call."""

    def start(self, engine: Engine) -> None:
        """Called before the first frame."""

    def found_servers(self, servers: list[IPNetwork]) -> None:
        """The rules list no servers, and from now on these are taken for them."""

    def found_excerpt(self, frames: list[Frame]) -> None:
        """The capture is so short that an engine needs `excerpt.lead_in`."""

    def ticked(self, now: i64) -> None:
        """Called after each tick of the engine."""

    def judged(self, frame: Frame, packet: Packet, outcome: Outcome) -> None:
        """Called once for each datagram and each stray fragment, in the order of `frame.now`."""

    def delayed(self, packet: Packet, syns: i64) -> None:
        """`packet` is a client's ACK, and completes a handshake of which `syns` SYNs were dropped."""


@final
class Judge:
    def __init__(self, rules: Rules, parser: str, seed: int, observers: list[Observer]) -> None:
        self.kernel = SimulatedKernel(rules, seed, parser)
        self.engine = self.kernel.engine
        self.rules = rules  # with the servers that were found, if it listed none
        self.finder = None if rules.gateway.servers else ServerFinder(rules)
        self.counts = Counts(rules, self.engine.reader)
        self.outcomes = column(len(OUTCOMES))  # frames with each
        self.sizes = column(len(OUTCOMES))  # their bytes on the wire
        self.kinds = column(KINDS)
        self.delayed: i64 = 0
        self.events: list[Event] = []
        self.attacks = AttackList()
        self.was_led_in = False
        self.first: i64 = -1
        self.now: i64 = 0
        self.keeps_slips = False
        self._observers = observers
        self._observed = len(observers) > 0
        self._next_tick: i64 = 0
        self._handshakes: Handshakes | None = None
        self._spare = Packet()
        self.kernel.tick(BEFORE_ANY_CAPTURE)
        for observer in observers:
            observer.start(self.engine)

    def prepared(self, rounds: Iterator[Round]) -> Iterator[Round]:
        """The same rounds, each after the engine has been told what looking ahead shows."""
        rounds, excerpt = read_opening(rounds)
        if excerpt:
            self._find_servers(excerpt)
            self.events += lead_in(self.kernel, self.rules, excerpt)
            self.was_led_in = len(self.engine.journal.attacks) > 0
            for observer in self._observers:
                observer.found_excerpt(excerpt)
        for arrived, ready in rounds:
            if not excerpt:
                self._find_servers(ready)
            yield arrived, ready

    def _find_servers(self, frames: list[Frame]) -> None:
        finder = self.finder
        if finder is not None and finder.look(frames):
            servers = finder.servers()
            self.rules = self.rules.with_servers(servers)
            self.kernel.apply(self.rules)
            for observer in self._observers:
                observer.found_servers(servers)

    def judge_all(self, frames: list[Frame]) -> None:
        for frame in frames:
            self.judge(frame)

    def judge(self, frame: Frame) -> None:
        self.now = frame.now
        if frame.now >= self._next_tick:
            self._advance(frame.now)
        outcome = ACCEPTED
        leader = frame.leader
        if frame.is_judged():
            outcome = self._judge_datagram(frame)
        elif leader is not None:
            outcome = leader.outcome or ACCEPTED
        elif frame.kind == DUPLICATE:
            self.engine.reader.read(self._spare, frame.ip_data, frame.ip_start, frame.ip_end)
            self.counts.count(frame, self._spare)
        frame.outcome = outcome
        self.outcomes[outcome.index] += 1
        self.sizes[outcome.index] += frame.size
        self.kinds[frame.kind] += 1

    def collect_events(self) -> None:
        journal = self.engine.journal
        if journal.has_events():
            self.events.extend(journal.take_events()[: MAX_EVENTS - len(self.events)])

    def _judge_datagram(self, frame: Frame) -> Outcome:
        engine = self.engine
        if frame.tunnel_start != frame.ip_start:
            choose_layer(frame, engine.context.servers, self.finder, engine.reader, self._spare)
        outcome = self.kernel.judge(frame.ip_data, frame.ip_start, frame.ip_end, frame.now)
        packet = engine.packet
        if self.keeps_slips and outcome.verdict == SLIP:
            frame.slip = engine.slip()
        self.counts.count(frame, packet)
        if packet.protocol == TCP:
            self._follow_handshake(packet, outcome)
        if self._observed:
            for observer in self._observers:
                observer.judged(frame, packet, outcome)
        return outcome

    def _follow_handshake(self, packet: Packet, outcome: Outcome) -> None:
        handshakes = self._handshakes
        if outcome.verdict == DROP and drops_syn(packet, outcome):
            if handshakes is None:
                handshakes = self._handshakes = Handshakes()
            handshakes.dropped(packet)
        elif handshakes is not None and (syns := handshakes.follow(packet)):
            self.delayed += syns
            for observer in self._observers:
                observer.delayed(packet, syns)

    def _advance(self, now: i64) -> None:
        if self.first < 0:
            self.first = now
        else:
            # A gateway goes on ticking through a silence, and that is when attacks end and defences relax.
            for at in range(self._next_tick + SECOND, min(now, self._next_tick + SETTLING_NS), SECOND):
                self._tick(at)
        self._tick(now)
        self._next_tick = (now // TICK_NS + 1) * TICK_NS

    def _tick(self, now: i64) -> None:
        self.kernel.tick(now)
        self.engine.take_peer_updates()  # there is no other worker to receive them
        self.collect_events()
        self.attacks.tick(self.engine.journal.take_attack_reports(now), now)
        for observer in self._observers:
            observer.ticked(now)
