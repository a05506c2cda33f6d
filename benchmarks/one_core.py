"""Floods from C, and the rate at which one core absorbs them.

A veth link does the receiver's work inside each send. So a sender that shares a core with the gateway's
programs gets only the time that they leave, and its rate is what the whole machine makes of that core.
"""

import ctypes
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from benchmarks.listeners import native
from inline.lab import plan
from inline.lab.link import ETH_P_IP, require_lab_addresses

ETHERNET = bytes.fromhex((plan.GATEWAY_MAC + plan.HOST_MAC).replace(":", "")) + ETH_P_IP.to_bytes(2)
CORE = {min(os.sched_getaffinity(0))}
OTHER_CORES = os.sched_getaffinity(0) - CORE or CORE
FULL_RATE = 1e8
SENDER_NICENESS = 5  # the unit puts Inline this far ahead of other programs


class Frames:
    """IPv4 packets, padded to one size. With `tries`, they are SYNs, each sent so often, a second apart."""

    def __init__(self, packets, tries=0):
        for packet in packets:
            require_lab_addresses(packet)
        size = max(map(len, packets))
        joined = b"".join(ETHERNET + packet.ljust(size, b"\0") for packet in packets)
        self._arguments = ctypes.create_string_buffer(joined), len(ETHERNET) + size, len(packets)
        self._tries, self._next = tries, ctypes.c_long()

    def offer(self, host, rate, seconds):
        """Returns how many were sent."""
        with host.entered(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as link:
            link.bind(("eth0", 0))
            timing = ctypes.c_double(rate), ctypes.c_double(seconds)
            return native().offer(link.fileno(), *self._arguments, self._tries, *timing)

    def converse(self, host, seconds):
        """Send them as fast as they are answered. Returns how many were."""
        with host.entered(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as link:
            link.bind(("eth0", ETH_P_IP))
            place = ctypes.byref(self._next)
            return native().converse(link.fileno(), *self._arguments, place, ctypes.c_double(seconds))


def offer(host, packets, rate, seconds):
    return Frames(packets).offer(host, rate, seconds)


@contextmanager
def on(cores):
    """This thread, and the threads and programs that it starts meanwhile, run on these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def flooding(host, frames, seconds, rate=FULL_RATE):
    """Flood from CORE, while the block runs on the others. Yields the future count of packets."""

    def send():
        os.sched_setaffinity(0, CORE)
        os.nice(SENDER_NICENESS)
        return frames.offer(host, rate, seconds)

    with ThreadPoolExecutor(1) as thread, on(OTHER_CORES):
        yield thread.submit(send)


def absorbed(host, frames, seconds):
    """Packets a second, if the gateway's programs were started `on(CORE)`."""
    with flooding(host, frames, seconds) as sent:
        return sent.result() / seconds
