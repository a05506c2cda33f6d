"""Owns a queue through netfilterqueue, and reads its socket many messages at a time."""

import ctypes
import errno
import os
import socket
import warnings
from contextlib import suppress

from netfilterqueue import COPY_NONE, NetfilterQueue

from inline.errors import InlineError
from inline.kernel.nfqueue import messages
from inline.kernel.nfqueue.counters import queue_counters
from inline.kernel.nfqueue.mmsg import LIBC, Header, Message, Span, address_in_memory
from inline.kernel.privileges import Capability, holds

BATCH = 64
# Room for a message's other attributes. The odd cache line keeps the slots out of each other's cache sets.
METADATA = 1024 + 64
BUFFER_PER_PACKET = 2048  # the kernel doubles it


class Binding:
    def __init__(self, number: int, length: int, copy_range: int, descriptor: int | None) -> None:
        """With a `descriptor`, it shares the socket of a queue that another process has bound."""
        self._number = number
        self._copy_range = copy_range
        self._owner = None
        if descriptor is None:
            self._owner = _bind(number, length)
            descriptor = os.dup(self._owner.get_fd())
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(False)
        self.slot_size = copy_range + METADATA
        # The kernel writes into this, though it is `bytes`: compiled code reads that type fastest. Only
        # copies of its parts are ever kept.
        self.slots = bytes(BATCH * self.slot_size)
        base = address_in_memory(self.slots)
        self._spans = [Span(base + slot * self.slot_size, self.slot_size) for slot in range(BATCH)]
        headers = [Header(spans=ctypes.pointer(span), span_count=1) for span in self._spans]
        self._messages = (Message * BATCH)(*[Message(header) for header in headers])
        self._recvmmsg = LIBC.recvmmsg
        self._descriptor = self.socket.fileno()

    def add_queue(self, number: int, length: int) -> None:
        """Bind one more queue to the socket, unless it is bound there already. It goes with the socket."""
        if (bound := queue_counters().get(number)) and bound.owner != self.socket.getsockname()[0]:
            self.close()
            raise InlineError(_why_not(number))
        if not bound:
            self.socket.send(messages.bind(number) + messages.set_length(number, length))

    def configure(self, number: int, flags: int) -> None:
        self.socket.send(messages.configure(number, flags, self._copy_range))

    def receive(self) -> int:
        """Fill the first slots with one message each, and return how many."""
        for _ in range(2):
            count: int = self._recvmmsg(self._descriptor, self._messages, BATCH, 0, None)
            if count >= 0:
                return count
            code = ctypes.get_errno()
            if code in (errno.EAGAIN, errno.EINTR):
                break
            if code != errno.ENOBUFS:  # after an overflow, what the buffer holds is still good
                raise OSError(code, os.strerror(code))
        return 0

    def close(self) -> None:
        # The binding's own unbind waits for a reply that a full socket loses, so ours goes first.
        # A shared queue needs neither: the kernel frees it with the last copy of its socket.
        with suppress(OSError):
            if self._owner:
                self.socket.send(messages.unbind(self._number))
        self.socket.close()
        self._owner = None


def _bind(number: int, length: int) -> NetfilterQueue:
    try:
        owner = NetfilterQueue()
        with warnings.catch_warnings(action="ignore"):  # of a smaller buffer, which shows as losses
            # No packet is sent until `configure`, so none can get between the binding and its replies.
            buffer = max(length, 256) * BUFFER_PER_PACKET
            owner.bind(number, lambda packet: packet.accept(), length, COPY_NONE, sock_len=buffer)
    except OSError:
        raise InlineError(_why_not(number)) from None
    os.set_inheritable(owner.get_fd(), False)
    return owner


def _why_not(number: int) -> str:
    """The kernel answers EPERM both for a queue in use and for missing privilege."""
    if not holds(Capability.NET_ADMIN):
        return f"binding queue {number} needs root, or CAP_NET_ADMIN"
    if bound := queue_counters().get(number):
        return f"queue {number} is in use by another program (netlink port {bound.owner})"
    return f"the kernel refused queue {number}; is the nfnetlink_queue module available?"
