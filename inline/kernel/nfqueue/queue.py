"""The verdict loop: read a batch from the kernel's queue, judge it, and answer it in one send."""

import socket
import time
from typing import Final, final

from librt.strings import BytesWriter, read_u16_be, read_u32_be
from mypy_extensions import i64, mypyc_attr

from inline.engine.engine import Engine
from inline.engine.outcome import DROP, SLIP, Outcome
from inline.engine.tcp.reasons import ABANDONED, SYN_CHALLENGE
from inline.kernel.nfqueue import binding, messages
from inline.kernel.nfqueue.before_dnat import Endpoint, PublicServices
from inline.kernel.nfqueue.binding import Limit
from inline.kernel.nfqueue.messages import (
    ABSENT,
    NF_ACCEPT,
    NF_DROP,
    find_attribute,
    host16,
    host32,
    write_verdict,
)
from inline.kernel.nfqueue.mmsg import BatchReceiver
from inline.kernel.nfqueue.replies import Replies
from inline.wire.packet import FROM_GATEWAY

BATCH: Final = 64
# Room for a message's other attributes. The odd cache line keeps the slots out of each other's cache sets.
METADATA: Final = 1024 + 64
TURN_NS: Final = 2_000_000
MAX_SAMPLE_BYTES: Final = 16 << 20
NO_RUN: Final = -1
CHALLENGED: Final = SYN_CHALLENGE.dropped
RESET: Final = ABANDONED.dropped


@mypyc_attr(allow_interpreted_subclasses=True)
class BaseQueue:
    """One worker's queues, and all that is done for a packet but to read it and to give the verdict."""

    def __init__(self, numbers: list[int], limit: Limit, whole_datagrams: bool) -> None:
        self.numbers = numbers
        self.links: list[socket.socket] = []  # the socket of each
        self.received: i64 = 0
        self.full_batches: i64 = 0  # in a row, up to the end of the last turn
        self.has_local_packets = False  # whether this host sent any, since the caller last cleared it
        # False if the host has no NAT and no stateful rule, which our own replies would have to satisfy.
        self.host_uses_conntrack = True
        self._limits = [limit] * len(numbers)
        self._length: i64 = limit.length
        self._whole_datagrams = whole_datagrams
        self._replies = Replies(BATCH)
        self._replies_left: i64 = 0  # in this batch
        self._public_services = PublicServices()
        self._sample: list[tuple[int, bytes, int, bool]] = []
        self._sample_packets: i64 = 0  # still wanted
        self._sample_bytes: i64 = 0

    def fileno(self) -> int:
        return self.links[0].fileno()

    def attach(self) -> None:
        """Set the queues up: at first, and after another process has had them."""
        for number, link in zip(self.numbers, self.links, strict=True):
            binding.configure(link, number, self._length, self._whole_datagrams)
        self._send_limits()

    def detach(self) -> None:
        """Give up whatever would keep another process from the queues."""

    def close(self) -> None:
        for link in self.links:
            link.close()
        self._replies.close()

    def set_limits(self, limits: list[Limit]) -> None:
        if limits != self._limits:
            self._limits = limits
            self._send_limits()

    def drain(self, engine: Engine, most_replies: int = BATCH) -> i64:
        """Judge what is waiting, for one short turn, and return how many packets that was. Never blocks."""
        before = self.received
        now: i64 = time.monotonic_ns()
        deadline = now + TURN_NS
        engine.context.epoch = time.time_ns() - now
        engine.context.can_reply = now >= self._replies.refused_until
        while now < deadline:
            self._replies_left = i64(most_replies)
            count = self.answer_batch(engine, now)
            self.full_batches = self.full_batches + 1 if count == BATCH else 0
            if count == 0:
                break
            if self._replies.waiting or self._replies.returning:
                self._replies.send()
            now = time.monotonic_ns()
        return self.received - before

    def start_sample(self, count: int) -> None:
        """Keep a copy of the next packets."""
        self._sample, self._sample_packets, self._sample_bytes = [], count, MAX_SAMPLE_BYTES

    def take_sample(self) -> list[tuple[int, bytes, int, bool]]:
        """Each packet's Unix time in nanoseconds, its bytes, its size on the wire, and if it was limited."""
        sample, self._sample, self._sample_packets = self._sample, [], 0
        return sample

    def answer_batch(self, engine: Engine, now: i64) -> i64:
        """Read up to BATCH messages, give each packet its verdict, and return how many were read."""
        raise NotImplementedError

    def judge(self, engine: Engine, data: bytes, start: i64, end: i64, hook: i64, now: i64) -> Outcome:
        self.received += 1
        if hook == FROM_GATEWAY:
            self.has_local_packets = True
        outcome = engine.judge(data, start, end, now, hook)
        if self._sample_packets > 0 and self._sample_bytes > 0:
            self._sample_packets -= 1
            self._sample_bytes -= end - start
            wall = now + engine.context.epoch
            self._sample.append((wall, data[start:end], engine.packet.size, outcome.index != 0))
        return outcome

    def challenge(self, engine: Engine, public: Endpoint | None, interface: i64, hardware: bytes) -> None:
        """Answer the SYN just judged, from its address before DNAT, which is `public` if known."""
        if self._replies_left == 0:
            return
        packet = engine.packet
        if public is None and self.host_uses_conntrack:
            public = self._public_services.get((packet.destination, int(packet.destination_port)))
        if public is not None:
            address, port = public
            packet.destination, packet.destination_port = address, port
        self._replies_left -= 1
        self._replies.returning.append((engine.reply(), interface, hardware))

    def reset(self, engine: Engine, interface: i64, hardware: bytes) -> None:
        """Answer the SYN-ACK just judged. One from a server on this host came by no interface."""
        if interface:
            self._replies.returning.append((engine.reply(), interface, hardware))
        else:
            self._replies.waiting.append(engine.reply())

    def slip(self, engine: Engine) -> bytes:
        """What goes on in place of the packet just judged; empty if nothing does."""
        if replacement := engine.replacement():
            return replacement
        if self._replies_left == 0:
            return b""
        self._replies_left -= 1
        self._replies.waiting.append(engine.reply())
        return engine.placeholder() if self.host_uses_conntrack else b""

    def _send_limits(self) -> None:
        for number, link, limit in zip(self.numbers, self.links, self._limits, strict=True):
            binding.set_limit(link, number, limit)


@final
class Queue(BaseQueue):
    def __init__(
        self, numbers: list[int], limit: Limit, whole_datagrams: bool = True, descriptor: int | None = None
    ) -> None:
        """With a `descriptor`, it shares the socket of queues that another process has bound."""
        self._link = binding.bind(numbers, limit) if descriptor is None else socket.socket(fileno=descriptor)
        super().__init__(numbers, limit, whole_datagrams)
        self.links = [self._link] * len(numbers)
        self._slot_size: i64 = (binding.WHOLE_DATAGRAM if whole_datagrams else binding.HEADERS) + METADATA
        self._receiver = BatchReceiver(self._link, self._slot_size, BATCH)
        self.attach()

    def answer_batch(self, engine: Engine, now: i64) -> i64:
        count: i64 = self._receiver.receive()
        if count > 0 and (verdicts := self._judge_batch(engine, count, now)):
            self._link.send(verdicts)
        return count

    def _judge_batch(self, engine: Engine, count: i64, now: i64) -> bytes:
        """A run of one queue and one verdict takes one message, and a rewritten packet takes its own."""
        data = self._receiver.slots
        out = BytesWriter()
        run: i64 = NO_RUN
        last_id: i64 = 0
        last_queue: i64 = 0
        for slot in range(count):
            at = slot * self._slot_size
            # Anything else is an error about a packet that the kernel has already discarded.
            if host16(data, at + 4) != messages.PACKET:
                continue
            end = at + min(host32(data, at), self._slot_size)
            at += messages.HEADER_SIZE
            queue = i64(read_u16_be(data, at - 2))
            header = find_attribute(data, at, end, messages.PACKET_HEADER)
            packet_id = i64(read_u32_be(data, header + 4))
            verdict = self._judge_message(engine, data, at, end, data[header + 10], now)
            replacement = self.slip(engine) if verdict == SLIP else b""
            answer: i64 = NF_DROP if verdict == DROP or (verdict == SLIP and not replacement) else NF_ACCEPT
            if run != NO_RUN and (answer != run or replacement or queue != last_queue):
                write_verdict(out, last_queue, run, last_id, b"")
            if replacement:
                write_verdict(out, queue, NF_ACCEPT, packet_id, replacement)
            run, last_id, last_queue = NO_RUN if replacement else answer, packet_id, queue
        if run != NO_RUN:
            write_verdict(out, last_queue, run, last_id, b"")
        return out.getvalue()

    def _judge_message(self, engine: Engine, data: bytes, at: i64, end: i64, hook: i64, now: i64) -> i64:
        payload = find_attribute(data, at, end, messages.PAYLOAD)
        start = end if payload == ABSENT else payload + 4
        if payload != ABSENT:
            end = min(end, payload + host16(data, payload))
        outcome = self.judge(engine, data, start, end, hook, now)
        if outcome is CHALLENGED and self._replies_left > 0:
            conntrack = find_attribute(data, at, payload, messages.CONNTRACK)
            public = None if conntrack == ABSENT else messages.original_destination(data, conntrack)
            interface, hardware = messages.last_hop(data, at, payload)
            self.challenge(engine, public, interface, hardware)
        elif outcome is RESET:
            interface, hardware = messages.last_hop(data, at, payload)
            self.reset(engine, interface, hardware)
        return outcome.verdict
