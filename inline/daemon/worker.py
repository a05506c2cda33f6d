"""A worker process: one queue, one engine, and a loop that waits for nothing but packets.

The supervisor runs this module with one end of a socket pair. The process does its slow imports,
then idles as a spare until the `start` command says which queue it is for.
"""

import contextlib
import gc
import ipaddress
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from inline.daemon.packet_sampler import Sampler
from inline.daemon.stats import Turns
from inline.daemon.worker_socket import Command, Message, Uplink, wait_for_command
from inline.engine.engine import Engine
from inline.engine.events import DropCount, Episode, PeerUpdate
from inline.errors import InlineError
from inline.kernel import privileges
from inline.kernel.nfqueue.counters import queue_counters
from inline.kernel.nfqueue.queue import Queue
from inline.kernel.privileges import Capability
from inline.rules import Rules
from inline.units import MILLISECOND, SECOND
from inline.wire.address import address_of

TICK_NS = SECOND // 10
LAST_DRAIN_NS = SECOND // 2


class Worker:
    def __init__(self, uplink: Uplink, kind: str, number: int, rules: Rules, seed: int, parser: str) -> None:
        self._uplink = uplink
        self._number = number
        self._engine = Engine(rules, seed=seed, parser=parser, share=rules.gateway.workers, live=True)
        # Left to the collector, everything imported so far would be walked in one long pause.
        gc.freeze()
        # Last, because a bound queue holds packets until the loop runs.
        self._queue = Queue(
            number, rules.gateway.queue_length, rules.gateway.fail_open, whole_datagrams=kind == "dns"
        )
        self._sampler = Sampler(self._queue)
        self._turns = Turns(time.thread_time_ns())
        self._stopping = False
        self._handlers: dict[str, Callable[..., Any]] = {
            "apply": self._apply,
            "tracking": self._set_tracking,
            "report": self._report,
            "heaviest": self._engine.journal.history.heaviest,
            "why": self._why,
            "hear": self._hear,
            "charge": self._charge,
        }

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._stop_soon)
        try:
            self._loop()
            deadline = time.monotonic_ns() + LAST_DRAIN_NS
            while self._queue.drain(self._engine) and time.monotonic_ns() < deadline:
                pass
        finally:
            self._queue.close()

    def _stop_soon(self, *_: object) -> None:
        self._stopping = True

    def _loop(self) -> None:
        engine, queue, uplink = self._engine, self._queue, self._uplink
        poll = select.poll()
        poll.register(queue, select.POLLIN)
        poll.register(uplink, select.POLLIN)
        next_tick = wait_ms = 0
        while not self._stopping:
            for descriptor, _ in poll.poll(wait_ms):
                if descriptor == uplink.fileno():
                    for command in uplink.receive():
                        self._execute(command)
                else:
                    queue.drain(engine)
            now = time.monotonic_ns()
            if ticked := now >= next_tick:
                next_tick = now + TICK_NS
                engine.tick(now)
                self._sampler.collect(now)
            is_behind = self._speak(ticked or engine.journal.is_urgent())
            wait_ms = 5 if is_behind else (next_tick - now) // MILLISECOND + 1
            self._turns.end(time.thread_time_ns(), now)

    def _speak(self, beat_is_due: bool) -> bool:
        """Whether more is waiting to be said. While nobody reads, it waits in the capped journal."""
        if not self._uplink.flush():
            return True
        if beat_is_due:
            self._uplink.send(self._beat())
        elif self._sampler.finished:
            self._uplink.send(self._sampler.next_piece())
        return bool(self._sampler.finished) or not self._uplink.flush()

    def _beat(self) -> Message:
        journal = self._engine.journal
        return {
            "received": self._queue.received,
            "events": journal.take_events(),
            "set_updates": journal.take_set_updates(),
            "news": self._engine.take_peer_updates(),
        }

    def _execute(self, command: Command) -> None:
        if command.name == "sample" and command.ticket is not None:
            self._sampler.request(command.ticket, now=time.monotonic_ns(), **command.arguments)
            return
        answer = self._handlers[command.name](**command.arguments)
        if command.ticket is not None:
            self._uplink.send({"ticket": command.ticket, "answer": answer})

    def _apply(self, rules: Rules) -> None:
        self._engine.apply(rules)
        self._queue.set_fail_open(rules.gateway.fail_open)

    def _set_tracking(self, dns_is_tracked: bool) -> None:
        self._queue.dns_is_tracked = dns_is_tracked

    def _report(self, with_metrics: bool) -> Message:
        """Between two drains no packet is half answered, so `waiting` and `received` never overlap."""
        counters = queue_counters().get(self._number)
        return {
            "received": self._queue.received,
            "waiting": counters.waiting if counters else 0,
            "metrics": [*self._engine.metrics(), self._turns.sample()] if with_metrics else None,
        }

    def _why(self, address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> list[Episode]:
        return self._engine.journal.history.about(address_of(address))

    def _hear(self, news: list[tuple[str, list[int]]]) -> None:
        now = time.monotonic_ns()
        for topic, values in news:
            self._engine.receive(PeerUpdate(topic, tuple(values)), now)

    def _charge(self, counts: list[DropCount]) -> None:
        now = time.monotonic_ns()
        for dropped in counts:
            self._engine.charge(dropped, now)


def serve(connection: socket.socket) -> None:
    start = wait_for_command(connection)
    uplink = Uplink(connection)
    try:
        worker = Worker(uplink, **start.arguments)
    except MemoryError:
        uplink.send({"ticket": start.ticket, "error": "no memory for the tables; lower max_table_size"})
    except InlineError as error:
        uplink.send({"ticket": start.ticket, "error": str(error)})
    else:
        privileges.keep_only(Capability.NET_ADMIN)  # the kernel checks it at every verdict
        privileges.name_process(f"inline-{start.arguments['kind']}")
        uplink.send({"ticket": start.ticket, "answer": None})
        worker.run()


def main() -> None:
    privileges.die_with_parent()
    privileges.keep_only(Capability.NET_ADMIN, Capability.NET_RAW)
    privileges.name_process("inline-spare")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    os.set_blocking(sys.stderr.fileno(), False)
    with contextlib.suppress(ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))


if __name__ == "__main__":
    main()
