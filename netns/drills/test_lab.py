"""The lab itself: it carries traffic, it is sealed, and it leaves nothing behind."""

import errno
import json
import subprocess
import sys
from pathlib import Path

import pytest

from inline.errors import InlineError
from inline.lab import plan
from inline.lab.cleanup import processes_in
from inline.lab.host import wait_for
from inline.lab.link import Flood, Link, send
from inline.lab.stamp import udp
from netns import forged
from netns.servers import dig, start_bind, start_nginx


def test_real_servers_answer_through_the_gateway_and_through_dnat(lab):
    start_bind(lab.server, signed=True)
    start_nginx(lab.server)
    for address in (*plan.SERVER, *lab.dnat(53)):
        assert "RRSIG" in dig(lab.client, "+dnssec", "www.signed.test", server=address)
    for address, source in zip(plan.SERVER, ("198.18.7.7", "2001:db8:7::7"), strict=True):
        with lab.client.connect(address, 80, source=source) as sock:
            sock.sendall(b"GET /\r\n")
            assert sock.recv(100) == b"hello\n"


def test_no_host_has_a_way_out(lab):
    for host, links in zip(lab.hosts, ({"eth0"}, {"wan", "lan"}, {"eth0"}), strict=True):
        up = json.loads(host.run("ip -json link show up").stdout)
        assert {link["ifname"] for link in up if link} == {"lo", *links}
        for family in ("-4", "-6"):
            assert "default" not in host.run("ip", family, "route", "show", "table", "all").stdout
        # Connecting a UDP socket looks the route up, and sends nothing.
        with pytest.raises(OSError, match=rf"Errno {errno.ENETUNREACH}\b"):
            host.connect("3fff::1", 9, udp=True)


def test_a_packet_with_an_address_from_outside_is_refused(lab):
    with pytest.raises(InlineError, match="3fff::1: no lab host holds it"):
        send(lab.client, [udp(("3fff::1", 9), (plan.SERVER.v6, 9), b"")])


def test_forged_syns_are_answered_and_their_sources_stay_silent(lab, version):
    syns = forged.segments(50, plan.SERVER.of(version))
    with lab.server.listen("::", 80), Link(lab.server) as server, Link(lab.client) as client:
        assert Flood(lab.client, syns, rate=1000, seconds=0.05).wait() == len(server.take()) > 0
        assert client.take()
        assert "SYN-RECV" in lab.server.run("ss -tan").stdout


OWNER = """
import os, sys
from inline.lab.network import Lab
lab = Lab()
lab.server.run("setsid --fork sh -c 'exec sleep 100 >&- 2>&-'")
print(lab.folder, os.readlink(f"/proc/self/fd/{lab.server.namespace}"), flush=True)
sys.stdin.read()
"""


def test_a_lab_vanishes_when_its_owner_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER], text=True, **pipes) as owner:
        folder, namespace = owner.stdout.readline().split()
        assert processes_in({namespace})
        owner.kill()
    wait_for(lambda: not Path(folder).exists(), "the folder to go")
    assert not processes_in({namespace})
