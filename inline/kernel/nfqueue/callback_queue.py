"""The reference for `Queue`: netfilterqueue binds, parses and answers, and calls back for each packet.

It serves `--parser scapy`. The library cannot take over a socket, so these queues are bound by the worker
itself, and are free for a moment whenever it is replaced.
"""

import select
import socket
import warnings
from typing import Any

from netfilterqueue import COPY_NONE, NetfilterQueue

from inline.engine.engine import Engine
from inline.engine.outcome import DROP, SLIP
from inline.kernel.nfqueue import binding, messages
from inline.kernel.nfqueue.queue import BATCH, CHALLENGED, RESET, BaseQueue

ETHERNET_ADDRESS_BYTES = 6


class CallbackQueue(BaseQueue):
    def __init__(self, numbers: list[int], limit: binding.Limit, whole_datagrams: bool) -> None:
        super().__init__(numbers, limit, whole_datagrams)
        self._readable = select.epoll()
        self._queues: list[NetfilterQueue] = []  # one object of the library's serves one queue
        self._batch: tuple[Engine, int]
        self.attach()

    def fileno(self) -> int:
        return self._readable.fileno()

    def attach(self) -> None:
        for number in self.numbers:
            try:
                queue = NetfilterQueue()
                with warnings.catch_warnings(action="ignore"):  # of a smaller buffer, which shows as losses
                    # No packet is sent yet, so none can get between the library and the kernel's replies.
                    queue.bind(number, self._on_packet, mode=COPY_NONE)
            except OSError:
                self.detach()
                raise binding.refusal(number) from None
            self._queues.append(queue)
            self.links.append(socket.fromfd(queue.get_fd(), socket.AF_NETLINK, socket.SOCK_RAW))
            self._readable.register(self.links[-1], select.EPOLLIN)
        super().attach()  # the library cannot ask for fail-open, GSO or a whole large datagram

    def detach(self) -> None:
        for number, link in zip(self.numbers, self.links, strict=False):
            # The library's own unbind waits for a reply that a full socket loses, so ours goes first.
            link.send(messages.unbind(number))
            link.setblocking(False)
            self._readable.unregister(link)
            link.close()
        self.links.clear()
        self._queues.clear()

    def close(self) -> None:
        self.detach()
        self._readable.close()
        super().close()

    def answer_batch(self, engine: Engine, now: int) -> int:
        self._batch, count = (engine, now), 0
        for queue, link in zip(self._queues, self.links, strict=True):
            source = _Source(link, BATCH - count)
            queue.run_socket(source)
            count += source.count
        return count

    def _on_packet(self, packet: Any) -> None:
        (engine, now), datagram = self._batch, packet.get_payload()
        outcome = self.judge(engine, datagram, 0, len(datagram), packet.hook, now)
        sender = (packet.get_hw() or b"")[:ETHERNET_ADDRESS_BYTES]
        if outcome is CHALLENGED:
            self.challenge(engine, None, packet.indev, sender)
        elif outcome is RESET:
            self.reset(engine, packet.indev, sender)
        if outcome.verdict == SLIP and (replacement := self.slip(engine)):
            packet.set_payload(replacement)
            packet.accept()
        elif outcome.verdict in (DROP, SLIP):
            packet.drop()
        else:
            packet.accept()


class _Source:
    """The library's loop reads 4 kB at a time until nothing is left, which in a flood is never."""

    def __init__(self, link: socket.socket, most: int) -> None:
        self.count = 0
        self._link = link
        self._most = most

    def recv(self, _size: int) -> bytes:
        if self.count == self._most:
            raise BlockingIOError(socket.EAGAIN, "the batch is full")
        message = self._link.recv(2 * binding.WHOLE_DATAGRAM, socket.MSG_DONTWAIT)
        self.count += 1
        return message
