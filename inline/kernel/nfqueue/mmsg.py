"""recvmmsg and sendmmsg, which Python's sockets lack."""

import ctypes
import errno
import os
import socket
import struct

LIBC = ctypes.CDLL(None, use_errno=True)
SOCKADDR_SIZE = 28  # of IPv6's, the longer one
# By family: where a datagram has its destination, where a sockaddr has it, and its length.
DESTINATIONS = {socket.AF_INET: (16, 4, 4), socket.AF_INET6: (24, 8, 16)}


class IoVector(ctypes.Structure):
    _fields_ = (("base", ctypes.c_void_p), ("size", ctypes.c_size_t))


class MsgHeader(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_size", ctypes.c_uint32),
        ("spans", ctypes.POINTER(IoVector)),
        ("span_count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_size", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


class MmsgHeader(ctypes.Structure):
    _fields_ = (("header", MsgHeader), ("received", ctypes.c_uint))


def address_in_memory(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0


class BatchReceiver:
    """Reads up to `most` messages in one call, each into a slot of its own."""

    def __init__(self, link: socket.socket, slot_size: int, most: int) -> None:
        # The kernel writes into this, though it is `bytes`: compiled code reads that type fastest. Only
        # copies of its parts are ever kept.
        self.slots = bytes(most * slot_size)
        base = address_in_memory(self.slots)
        self._spans = [IoVector(base + slot * slot_size, slot_size) for slot in range(most)]
        headers = [MsgHeader(spans=ctypes.pointer(span), span_count=1) for span in self._spans]
        messages = (MmsgHeader * most)(*[MmsgHeader(header) for header in headers])
        self._arguments = link.fileno(), messages, most, int(socket.MSG_DONTWAIT), None
        self._recvmmsg = LIBC.recvmmsg

    def receive(self) -> int:
        """Fill the first slots, and return how many. Never blocks."""
        for _ in range(2):
            count: int = self._recvmmsg(*self._arguments)
            if count >= 0:
                return count
            code = ctypes.get_errno()
            if code in (errno.EAGAIN, errno.EINTR):
                break
            if code != errno.ENOBUFS:  # after an overflow, what the buffer holds is still good
                raise OSError(code, os.strerror(code))
        return 0


class RawSender:
    """Sends up to `most` whole IP datagrams of one family in one call."""

    def __init__(self, family: socket.AddressFamily, most: int) -> None:
        self.socket = socket.socket(family, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.IPPROTO_RAW)
        self._destination = DESTINATIONS[family]
        self._names = ctypes.create_string_buffer(struct.pack("H", family).ljust(SOCKADDR_SIZE, b"\0") * most)
        self._spans = (IoVector * most)()
        self._messages = (MmsgHeader * most)()
        for index in range(most):
            name = ctypes.addressof(self._names) + index * SOCKADDR_SIZE
            self._messages[index].header = MsgHeader(
                name, SOCKADDR_SIZE, ctypes.pointer(self._spans[index]), 1
            )
        # Writing through these views is several times faster than through the structures.
        self._name_bytes = memoryview(self._names).cast("B")
        self._span_words = memoryview(self._spans).cast("B").cast("P")

    def send(self, datagrams: list[bytes]) -> bool:
        """Returns whether all were sent. One that is refused does not hold up the rest."""
        joined = b"".join(datagrams)
        base, names, words = address_in_memory(joined), self._name_bytes, self._span_words
        source, target, length = self._destination
        for index, datagram in enumerate(datagrams):
            words[2 * index], words[2 * index + 1] = base, len(datagram)
            names[target : target + length] = datagram[source : source + length]
            base += len(datagram)
            target += SOCKADDR_SIZE
        done = refused = 0
        while done < len(datagrams):
            first = ctypes.byref(self._messages, done * ctypes.sizeof(MmsgHeader))
            sent = LIBC.sendmmsg(self.socket.fileno(), first, len(datagrams) - done, 0)
            done += max(sent, 1)
            refused += sent < 1
        return refused == 0
