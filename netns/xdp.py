"""The BPF program in the lab's gateway, and a link on which a drill can read whole frames."""

import fcntl
import json
import os
import struct
from contextlib import contextmanager, suppress

from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from inline.lab.link import ETH_P_IP, ETH_P_IPV6, Link, addresses, parts, require_lab_addresses, send
from inline.lab.stamp import packed, udp
from inline.wire.fast import FastReader
from inline.wire.packet import ACK, Packet
from inline.wire.tcp_reply import tcp_reply

XDP = '\n[xdp]\ninterfaces = ["wan"]\n'
ONE_TAG, TWO_TAGS = bytes.fromhex("81000007"), bytes.fromhex("88a8000581000007")
TUNSETIFF, TAP_WITHOUT_PREFIX = 0x400454CA, 0x1002
GATEWAY_MAC, HOST_MAC = (bytes.fromhex(each.replace(":", "")) for each in (plan.GATEWAY_MAC, plan.HOST_MAC))


class InlineWithXdp(Inline):
    """Every rules file that it is given has `[xdp]` too."""

    def write_rules(self, rules):
        super().write_rules(rules + XDP)

    def start(self, *options):
        super().start(*options)
        self.process.wait_until(lambda: program_on(self.host), "XDP to be attached")
        return self


class InlineWithoutBpf(Inline):
    """It lacks the privileges to load the program, so the chains and the workers do everything."""

    launcher = ("setpriv", "--bounding-set=-bpf,-perfmon,-sys_admin")


def at_tc(inline):
    """The interfaces that have the program at tc's ingress."""
    return inline.json("status")["fast_path"]["interfaces"]


def program_on(host, interface="wan"):
    """The id of the XDP program on the interface, or None."""
    [link] = json.loads(host.run(f"ip -json link show {interface}").stdout)
    return link.get("xdp", {}).get("prog", {}).get("id")


def dropped(inline, reason=None):
    return inline.metric("inline_xdp_dropped_packets_total", **({"reason": reason} if reason else {}))


def frame(packet, tags=b"", macs=GATEWAY_MAC + HOST_MAC):
    return macs + tags + (ETH_P_IP if packet[0] >> 4 == 4 else ETH_P_IPV6).to_bytes(2) + packet


class Tap:
    def __init__(self, descriptor):
        self._descriptor = descriptor

    def send(self, packet, tags=b"", macs=GATEWAY_MAC + HOST_MAC):
        require_lab_addresses(packet)
        os.write(self._descriptor, frame(packet, tags, macs))

    def take(self):
        frames = []
        with suppress(BlockingIOError):
            for _ in range(10_000):
                frames.append(os.read(self._descriptor, 2048))
        return frames


@contextmanager
def tap(host, name):
    """An interface that runs XDP in driver mode, and leaves VLAN tags in its frames."""
    with host.entered():
        descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITHOUT_PREFIX))
        host.run(f"ip link set {name} address {plan.GATEWAY_MAC} up")
        yield Tap(descriptor)
    finally:
        os.close(descriptor)


def passes(lab, source):
    """Whether a datagram from this source reaches the server before one that follows it."""
    with Link(lab.server) as link:
        send(lab.client, [udp((each, 4000), (plan.SERVER.v4, 9), b"") for each in (source, plan.CLIENT.v4)])
        first, *_ = wait_for(link.take, "a datagram")
    return addresses(first)[0] == packed(source)


def expect_challenges(trunk, syns, tags):
    """Each is what a worker would send, with the SYN's own VLAN tags."""

    def replies_by_ports():
        for syn in syns:
            trunk.send(syn, tags)
        return {each[-20:-16]: each for each in trunk.take() if each[:6] == HOST_MAC}

    replies, packet = wait_for(replies_by_ports, "challenges"), Packet()
    for syn in syns:
        segment = parts(syn)[2]
        if reply := replies.pop(segment[2:4] + segment[:2], None):
            FastReader().read(packet, syn, 0, len(syn))
            number = int.from_bytes(reply[-12:-8])
            assert 2**20 <= (packet.sequence - number) % 2**32 < 2**30
            assert reply == frame(
                tcp_reply(packet, ACK, number ^ 0xFFFF_FFFF, number), tags, HOST_MAC + GATEWAY_MAC
            )
    assert not replies
