"""Heavy honest traffic, which the lab's hosts count in their own firewalls so that no socket must keep up."""

import itertools
import re
import shutil
import time
from ipaddress import ip_address

from inline.lab import plan
from inline.lab.link import Flood
from inline.lab.stamp import udp
from netns.servers import folder_for

SERVER = plan.SERVER.v4
NTP = 123
NTP_REQUEST = b"\x23".ljust(48, b"\0")
HONEST = "198.18.0.0/16"

_serials = itertools.count()


def honest(count, first=0):
    return [str(ip_address("198.18.0.1") + first + number) for number in range(count)]


def sockets(addresses, port, size, *, to=SERVER, source_port=40000):
    return [udp((address, source_port), (to, port), bytes(size)) for address in addresses]


class Sink:
    """Takes the packets that fit a match, and says nothing, as a collector does."""

    def __init__(self, host, match, target="-j DROP"):
        self._host, self._chain = host, f"SINK-{next(_serials)}"
        for rule in (
            f"-N {self._chain}",
            f"-A {self._chain} {target}",
            f"-A PREROUTING {match} -j {self._chain}",
        ):
            host.run(f"iptables -w -t raw {rule}")

    def count(self):
        listed = self._host.run(f"iptables -w -t raw -v -S {self._chain}").stdout
        return int(re.search(r"-c (\d+)", listed)[1])


def delivered(lab, sink, packets, rate, seconds):
    """How many of them reach the sink, and how many were sent."""
    before = sink.count()
    sent = Flood(lab.client, packets, rate=rate, seconds=seconds).wait()
    time.sleep(0.3)
    return sink.count() - before, sent


def start_chrony(host):
    """It serves its own clock, and `-x` keeps it from ever setting that."""
    folder = folder_for(host, "chrony")
    program = shutil.copy(shutil.which("chronyd") or "chronyd", folder)
    settings = ("local stratum 3", "allow all", "cmdport 0", "bindcmdaddress /", f"pidfile {folder}/pid")
    process = host.start(program, "-x", "-d", "-u", "root", "-f", "/dev/null", *settings)
    process.wait_until(lambda: ":007B " in host.read("/proc/net/udp"), "chronyd to listen")
    return process
