"""The verdict loop: read a batch from the kernel's queue, judge it, and answer it in one send."""

import time
from typing import Final, final

from librt.strings import BytesWriter, read_u16_be, read_u32_be
from mypy_extensions import i64

from inline.engine.engine import Engine
from inline.engine.guard import FROM_GATEWAY
from inline.engine.outcome import DROP, SLIP
from inline.engine.tcp.reasons import SYN_CHALLENGE
from inline.kernel.nfqueue import messages
from inline.kernel.nfqueue.before_dnat import PublicServices
from inline.kernel.nfqueue.binding import BATCH, Binding
from inline.kernel.nfqueue.messages import (
    ABSENT,
    NF_ACCEPT,
    NF_DROP,
    find_attribute,
    host16,
    host32,
    write_verdict,
)
from inline.kernel.nfqueue.replies import Replies
from inline.wire.slip import is_judged

WHOLE_DATAGRAM: Final = 65536
HEADERS: Final = 2048  # more than a link's MTU, so extension headers cannot push TCP's out of the copy
TURN_NS: Final = 2_000_000
MAX_SAMPLE_BYTES: Final = 16 << 20
NO_RUN: Final = -1
CHALLENGED: Final = SYN_CHALLENGE.dropped
# Sending a reply costs several verdicts, so after this many full batches in a row most are left unsent.
BACKED_UP: Final = 32
REPLIES_WHEN_BACKED_UP: Final = 8


@final
class Queue:
    def __init__(
        self,
        number: int,
        length: int,
        fail_open: bool = True,
        whole_datagrams: bool = True,
        descriptor: int | None = None,
        strangers_number: int | None = None,
    ) -> None:
        """The strangers' queue shares the socket, so packets keep their order but each overflows alone."""
        self.number: i64 = number
        self.has_strangers = strangers_number is not None
        self._numbers = [number] if strangers_number is None else [number, strangers_number]
        self.received: i64 = 0
        self.has_local_packets = False  # whether this host sent any, since the caller last cleared it
        self._replies = Replies()
        self._replies_due: i64 = 0  # our own, which come back through the queue and are no local server's
        self._length: i64 = length
        self._public_services = PublicServices()
        self._binding = Binding(number, length, WHOLE_DATAGRAM if whole_datagrams else HEADERS, descriptor)
        # With GSO, several UDP datagrams can arrive as one.
        self._flags = 0 if whole_datagrams else messages.GSO
        self.dns_is_tracked = True  # by conntrack, whose NAT and rules our own replies must then satisfy
        self._sample: list[tuple[int, bytes, int, bool]] = []
        self._sample_packets: i64 = 0  # still wanted
        self._sample_bytes: i64 = 0
        self._full_batches: i64 = 0
        if strangers_number is not None:
            self._binding.add_queue(strangers_number, length)
        self.set_fail_open(fail_open)
        if not whole_datagrams:  # TCP's challenges leave from the address that the client used
            for each in self._numbers:
                self._binding.socket.send(messages.ask_for_conntrack(each))

    def fileno(self) -> int:
        return self._binding.socket.fileno()

    def set_fail_open(self, fail_open: bool) -> None:
        for number in self._numbers:
            self._configure(number, fail_open)

    def set_length(self, length: int) -> None:
        """Packets that are already waiting stay. Those beyond the length follow `fail_open`."""
        for number in self._numbers:
            self._binding.socket.send(messages.set_length(number, length))

    def limit_strangers(self, length: int, fail_open: bool) -> None:
        self._binding.socket.send(messages.set_length(self._numbers[1], length))
        self._configure(self._numbers[1], fail_open)

    def has_more(self) -> bool:
        """Whether the last turn ended with packets still waiting."""
        return self._full_batches > 0

    def drain(self, engine: Engine) -> i64:
        """Judge what is waiting, for one short turn, and return how many packets that was. Never blocks."""
        before = self.received
        now: i64 = time.monotonic_ns()
        deadline = now + TURN_NS
        engine.context.epoch = time.time_ns() - now
        engine.context.can_reply = now >= self._replies.refused_until
        while now < deadline:
            count: i64 = self._binding.receive()
            self._full_batches = self._full_batches + 1 if count == BATCH else 0
            if count == 0:
                break
            verdicts = self._judge_batch(engine, count, now)
            if len(verdicts):
                self._binding.socket.send(verdicts)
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

    def close(self) -> None:
        self._binding.close()
        self._replies.close()

    def _configure(self, number: int, fail_open: bool) -> None:
        self._binding.configure(number, self._flags | messages.FAIL_OPEN if fail_open else self._flags)

    def _judge_batch(self, engine: Engine, count: i64, now: i64) -> bytes:
        """A run of one queue and one verdict takes one message, and a rewritten packet takes its own."""
        data = self._binding.slots
        slot_size: i64 = self._binding.slot_size
        out = BytesWriter()
        run: i64 = NO_RUN
        last_id: i64 = 0
        last_queue: i64 = 0
        for slot in range(count):
            at = slot * slot_size
            # Anything else is an error about a packet that the kernel has already discarded.
            if host16(data, at + 4) != messages.PACKET:
                continue
            end = at + min(host32(data, at), slot_size)
            at += messages.HEADER_SIZE
            queue = i64(read_u16_be(data, at - 2))
            header = find_attribute(data, at, end, messages.PACKET_HEADER)
            packet_id = i64(read_u32_be(data, header + 4))
            engine.context.hook = data[header + 10]
            if engine.context.hook == FROM_GATEWAY and self._replies_due > 0:
                self._replies_due -= 1
            elif engine.context.hook == FROM_GATEWAY:
                self.has_local_packets = True
            verdict = self._judge(engine, data, at, end, now)
            replacement = self._slip(engine) if verdict == SLIP else b""
            answer: i64 = NF_DROP if verdict == DROP or (verdict == SLIP and not replacement) else NF_ACCEPT
            if run != NO_RUN and (answer != run or replacement or queue != last_queue):
                write_verdict(out, last_queue, run, last_id, b"")
            if replacement:
                write_verdict(out, queue, NF_ACCEPT, packet_id, replacement)
            run, last_id, last_queue = NO_RUN if replacement else answer, packet_id, queue
        if run != NO_RUN:
            write_verdict(out, last_queue, run, last_id, b"")
        return out.getvalue()

    def _judge(self, engine: Engine, data: bytes, at: i64, end: i64, now: i64) -> i64:
        self.received += 1
        payload = find_attribute(data, at, end, messages.PAYLOAD)
        start = end if payload == ABSENT else payload + 4
        if payload != ABSENT:
            end = min(end, payload + host16(data, payload))
        outcome = engine.judge(data, start, end, now)
        if self._sample_packets > 0 and self._sample_bytes > 0:
            self._sample_packets -= 1
            self._sample_bytes -= end - start
            wall = now + engine.context.epoch
            self._sample.append((wall, data[start:end], engine.packet.size, outcome.index != 0))
        if outcome is CHALLENGED and self._can_reply():
            self._challenge(engine, data, at, payload)
        return outcome.verdict

    def _challenge(self, engine: Engine, data: bytes, at: i64, end: i64) -> None:
        packet = engine.packet
        conntrack = find_attribute(data, at, end, messages.CONNTRACK)
        if conntrack != ABSENT:
            packet.destination, packet.destination_port = messages.original_destination(data, conntrack)
        elif self.dns_is_tracked:  # or else the host has no NAT
            address, port = self._public_services.get((packet.destination, int(packet.destination_port)))
            packet.destination, packet.destination_port = address, port
        interface, hardware = messages.last_hop(data, at, end)
        self._replies.returning.append((engine.reply(), interface, hardware))

    def _can_reply(self) -> bool:
        replies = self._replies
        return (
            self._full_batches <= BACKED_UP
            or len(replies.waiting) + len(replies.returning) < REPLIES_WHEN_BACKED_UP
        )

    def _slip(self, engine: Engine) -> bytes:
        """What goes on in place of the packet; empty if nothing does."""
        if replacement := engine.replacement():
            return replacement
        if not self._can_reply():
            return b""
        reply = engine.reply()
        self._replies.waiting.append(reply)
        if not is_judged(reply):
            self._replies_due = min(self._replies_due + 1, self._length)
        return engine.placeholder() if self.dns_is_tracked else b""
