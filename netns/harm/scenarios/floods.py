"""Floods that are shaped so that the automatic filter for them would catch honest clients too.

Each is a little over the shipped threshold, and small enough for the bare server to shrug off.
"""

import itertools
import time
from random import Random

from inline.lab import plan
from inline.lab.link import Flood
from inline.lab.stamp import address_in, udp
from inline.lab.traffic.exchanges import any_port
from netns.harm.scenario import Kind, scenario
from netns.probes import running
from netns.syn_flood import strangers
from netns.victim import HELLO_BYTES, NTP_SERVER, Echoes

SERVER = plan.SERVER.v4
GAME, IKE, SYSLOG = 27015, 4500, 514
RATE = 15_000
SECONDS = 3
OFFICE = "203.0.113.7"


def forged(port, *, source=plan.SILENT.v4, source_port=None, copies=1, count=8 * RATE):
    """Datagrams of the very size that honest ones have."""
    random = Random(port)
    ends = (((address_in(source, random), source_port or any_port(random))) for _ in range(count // copies))
    packets = (udp(end, (SERVER, port or any_port(random)), bytes(HELLO_BYTES)) for end in ends)
    return [packet for packet in packets for _ in range(copies)]


def under(flood, lab, inline, clients, *, rate=RATE, seconds=SECONDS, is_filtered=True):
    with clients, Flood(lab.client, flood, rate=rate, seconds=60):
        if inline and is_filtered:
            inline.process.wait_until(lambda: inline.metric("inline_filtered_packets_total"), "a filter")
        with running(clients):
            time.sleep(seconds)
        return clients.served(), clients.tried


def newcomers(lab, port, sources):
    """Twenty a second, who each try four times."""
    return Echoes(lab.client, lab.server, SERVER, port, tries=4, every=10, sources=sources)


def from_everywhere(port=0):
    return zip(strangers(1000, 4), itertools.repeat(port))


@scenario(Kind.FILTERED, quick=True)
def players_in_a_lookalike_flood(lab, protect):
    """20 players are in a game when a flood copies their port and their size"""
    inline = protect("floods.packets_per_second = 500")
    players = Echoes(lab.client, lab.server, SERVER, GAME, flows=20)
    flood = forged(GAME, count=40_000)
    return under(flood, lab, inline, players, rate=2000, seconds=0.5)


@scenario(Kind.FILTERED)
def newcomers_in_a_lookalike_flood(lab, protect):
    """New players join while a flood from random sources copies their first packet"""
    return under(forged(GAME), lab, protect("[floods]"), newcomers(lab, GAME, from_everywhere()))


@scenario(Kind.FILTERED)
def newcomers_in_a_flood_that_retries(lab, protect):
    """The same, and each forged source tries twice, as a real one would"""
    players = newcomers(lab, GAME, from_everywhere())
    return under(forged(GAME, copies=2), lab, protect("[floods]"), players, is_filtered=False)


@scenario(Kind.FILTERED)
def office_whose_address_is_forged(lab, protect):
    """New players join from one office while a flood forges its address"""
    office = newcomers(lab, GAME, itertools.repeat((OFFICE, 0)))
    return under(
        forged(GAME, source=OFFICE, source_port=40000), lab, protect("[floods]"), office, is_filtered=False
    )


@scenario(Kind.FILTERED)
def vpn_peers_in_a_reflection(lab, protect):
    """New IKE peers call from port 4500 to 4500 while a reflection does the same"""
    peers = newcomers(lab, IKE, from_everywhere(IKE))
    return under(forged(IKE, source_port=IKE), lab, protect("[floods]"), peers)


@scenario(Kind.FILTERED)
def own_lookups_in_a_reflection(lab, protect):
    """The host asks its NTP server while a flood forges that server's answers"""
    lookups = Echoes(lab.server, lab.client, NTP_SERVER.v4, 123, every=10)
    return under(forged(0, source=NTP_SERVER.v4, source_port=123), lab, protect("[floods]"), lookups)


@scenario(Kind.FILTERED)
def newcomers_beside_a_flooded_public_address(lab, protect):
    """Behind DNAT, a flood at random ports of the public address copies new players' first packet"""
    public, random = lab.dnat(GAME).v4, Random(1)
    ends = ((address_in(plan.SILENT.v4, random), any_port(random)) for _ in range(8 * RATE))
    flood = [udp(end, (public, any_port(random)), bytes(HELLO_BYTES)) for end in ends]
    players = Echoes(lab.client, lab.server, SERVER, GAME, every=10, sources=from_everywhere(), via=public)
    return under(flood, lab, protect("[floods]"), players)
