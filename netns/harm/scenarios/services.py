"""Honest traffic that is heavy, silent or beside a flood, under the shipped rules."""

import itertools
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

from inline.lab import plan
from inline.lab.link import Flood, Link
from inline.lab.stamp import address_in, fragments, tcp, udp
from inline.lab.traffic.exchanges import any_port
from netns.harm.scenario import Kind, scenario
from netns.harm.scenarios.floods import RATE, SYSLOG, forged, from_everywhere, under
from netns.probes import running
from netns.streams import HONEST, NTP, NTP_REQUEST, SERVER, Sink, delivered, honest, sockets, start_chrony
from netns.syn_flood import behind_a_firewall
from netns.victim import SHIPPED, Echoes

VIDEO, SIP, WIREGUARD, VXLAN, BOTS = 5004, 5060, 51820, 4789, 9999
INSIDE = ("203.0.113.1", "203.0.113.2")  # a tunnel's ends


def no_attack(inline, served):
    assert not inline or inline.json("attacks") == []
    return served


def a_filter(inline):
    if inline:
        inline.process.wait_until(lambda: inline.metric("inline_filtered_packets_total"), "a filter")


def behind_dnat(lab, port):
    """With a firewall that drops all else. Returns the public address."""
    behind_a_firewall(lab)
    lab.gateway.iptables(f"-A FORWARD -p udp --dport {port} -j ACCEPT")
    return lab.dnat(port).v4


def through_a_tunnel(lab, near, near_address):
    """80 blocks of 1 MB in 4 s. Those that have not come 4 s later are lost."""
    ends = ((lab.client, plan.CLIENT.v4, near_address), (near, near_address, plan.CLIENT.v4))
    for (host, own, other), (inside, peer) in zip(ends, (INSIDE, INSIDE[::-1]), strict=True):
        host.run(f"ip link add overlay type vxlan id 1 local {own} remote {other} dstport {VXLAN}")
        host.run("ethtool -K overlay tso off gso off")  # so that each packet crosses the gateway by itself
        host.run(f"ip address add {inside} dev overlay")
        host.run("ip link set overlay up")
        host.run(f"ip route add {peer} dev overlay table local")
    began, received = time.monotonic(), 0

    def send():
        with suppress(OSError), lab.client.connect(INSIDE[1], 5001, source=INSIDE[0]) as sender:
            for block in range(80):
                time.sleep(max(0, began + block / 20 - time.monotonic()))
                sender.sendall(bytes(10**6))

    with near.listen(INSIDE[1], 5001) as listener, ThreadPoolExecutor() as threads:
        threads.submit(send)
        with listener.accept()[0] as receiver:
            while time.monotonic() < began + 8 and (data := receiver.recv(1 << 20)):
                received += len(data)
    return received // 10**6, 80


@scenario(Kind.MISTAKEN)
def tunnel_through_the_gateway(lab, protect):
    """TCP at 160 Mbit/s through a kernel VXLAN, whose two directions go to one port"""
    inline = protect(SHIPPED)
    return no_attack(inline, through_a_tunnel(lab, lab.server, SERVER))


@scenario(Kind.MISTAKEN)
def tunnel_that_ends_on_the_gateway(lab, protect):
    """The same, to a gateway that has a MASQUERADE rule"""
    lab.gateway.iptables("-t nat -A POSTROUTING -o lan -j MASQUERADE")
    inline = protect(SHIPPED)
    return no_attack(inline, through_a_tunnel(lab, lab.gateway, plan.GATEWAY_WAN.v4))


def time_requests(count, to, first=0):
    """Each is the only packet of its flow."""
    addresses = honest(60_000)
    ends = ((addresses[n % 60_000], 41_000 + n // 60_000) for n in range(first, first + count))
    return [udp(end, (to, NTP), NTP_REQUEST) for end in ends]


@scenario(Kind.MISTAKEN)
def time_server_that_grows(lab, protect):
    """chrony, behind DNAT and a closed firewall, goes from 8,000 to 12,000 requests a second"""
    public, _ = behind_dnat(lab, NTP), start_chrony(lab.server)
    inline, requests = protect(SHIPPED), Sink(lab.server, f"-p udp --dport {NTP}", "")
    answers = Sink(lab.client, f"-p udp --sport {NTP}")
    before = delivered(lab, requests, time_requests(16_000, public), 8000, 2)
    after = delivered(lab, requests, time_requests(48_000, public, 16_000), 12_000, 4)
    assert answers.count() > 0.5 * before[1]
    return no_attack(inline, (before[0] + after[0], before[1] + after[1]))


@scenario(Kind.MISTAKEN)
def time_clients_beside_forged_requests(lab, protect):
    """250 clients ask chrony once, beside 15,000 forged requests a second that it answers"""
    start_chrony(lab.server)
    protect(SHIPPED)
    random, requests = Random(1), Sink(lab.server, f"-s {HONEST} -p udp", "")
    ends = ((address_in(plan.SILENT.v4, random), any_port(random)) for _ in range(6 * RATE))
    with Flood(lab.client, [udp(end, (SERVER, NTP), NTP_REQUEST) for end in ends], rate=RATE, seconds=6):
        return delivered(lab, requests, time_requests(250, SERVER), 62.5, 4)


def silent(lab, protect, packets, rate):
    inline = protect(SHIPPED)
    return no_attack(inline, delivered(lab, Sink(lab.server, "-p udp"), packets, rate, 4))


@scenario(Kind.MISTAKEN)
def video_feed(lab, protect):
    """A 120 Mbit/s feed begins, behind DNAT and a closed firewall"""
    return silent(lab, protect, sockets(honest(1), VIDEO, 1316, to=behind_dnat(lab, VIDEO)), 11_000)


@scenario(Kind.MISTAKEN)
def fragmented_feed(lab, protect):
    """A feed of 4 kB datagrams begins, in 15,000 fragments a second, behind DNAT"""
    [whole] = sockets(honest(1), VIDEO, 4000, to=behind_dnat(lab, VIDEO))
    return silent(lab, protect, [each for n in range(20_000) for each in fragments(whole, n + 1)], RATE)


@scenario(Kind.MISTAKEN)
def syslog_from_new_ports(lab, protect):
    """200 hosts begin to log 12,000 messages a second, each from a new port"""
    ports = range(40_000, 40_240)
    return silent(
        lab,
        protect,
        [each for n in ports for each in sockets(honest(200), SYSLOG, 150, source_port=n)],
        12_000,
    )


@scenario(Kind.MISTAKEN)
def recorded_calls(lab, protect):
    """300 calls are recorded, each at a port of its own"""
    calls = [
        udp((honest(2)[n % 2], 20_000 + 2 * n), (SERVER, 30_000 + 2 * n), bytes(172)) for n in range(300)
    ]
    return silent(lab, protect, calls, RATE)


def players_come_back(lab):
    """chrony stands in for the game. Counts those who are answered within a second of its start."""
    lab.client.run("ipset create answered hash:ip")
    Sink(lab.client, f"-p udp --sport {NTP}", "-j SET --add-set answered dst")
    Sink(lab.client, f"-d {HONEST}")
    players = [udp((address, 40_000), (SERVER, NTP), NTP_REQUEST) for address in honest(3000)]
    with Flood(lab.client, players, rate=5 * len(players), seconds=30):
        time.sleep(3)
        start_chrony(lab.server)
        time.sleep(1)
        return lab.client.run("ipset save answered").stdout.count("\nadd "), len(players)


@scenario(Kind.MISTAKEN)
def game_that_restarts(lab, protect):
    """A service is down for 3 s, and 3,000 players retry five times a second"""
    game, inline = start_chrony(lab.server), protect(SHIPPED)
    Flood(lab.client, time_requests(20, SERVER, 50_000), rate=20, seconds=1).wait()
    game.stop()
    return no_attack(inline, players_come_back(lab))


@scenario(Kind.FILTERED)
def game_that_starts_late(lab, protect):
    """The same at a port that has never answered, so that they are filtered until it does"""
    protect(SHIPPED)
    return players_come_back(lab)


@scenario(Kind.MISTAKEN)
def busy_proxies(lab, protect):
    """20 proxies finish 12,000 handshakes a second, and each SYN must arrive at its first try"""
    inline, web = protect(SHIPPED), (SERVER, 443)
    ends = [(address, port) for port in range(1024, 2824) for address in honest(20)]
    steps = [(tcp(end, web, "S", 1), tcp(web, end, "SA", 7, 2), tcp(end, web, "A", 2, 8)) for end in ends]
    following = {each[n][12:]: each[n + 1] for each in steps for n in (0, 1)}  # less what a router changes
    sink = Sink(lab.server, "-p tcp --syn")
    for host in (lab.server, lab.client):
        Sink(host, "-p tcp")
    with Link(lab.client) as proxies, Link(lab.server) as server:
        began = time.monotonic()
        for turn in range(len(steps) // 60 + 100):
            time.sleep(max(0, began + turn / 200 - time.monotonic()))
            for syn, _, _ in steps[60 * turn : 60 * turn + 60]:
                proxies.send(syn)
            for link in (server, proxies):
                for reply in filter(None, (following.get(each[12:]) for each in link.take())):
                    link.send(reply)
    return no_attack(inline, (sink.count(), len(steps)))


def feeds_in_a_flood(lab, inline, feeds, rate, upset=lambda: None):
    """They run for 3 s before the flood, and for as long as `upset` takes and 3 s more in it."""
    sink, flood = Sink(lab.server, f"-s {HONEST} -p udp"), forged(SYSLOG, count=20 * RATE)
    Sink(lab.server, "-p udp")
    with Flood(lab.client, feeds, rate=rate, seconds=120) as feeding:
        time.sleep(3)
        with Flood(lab.client, flood, rate=RATE, seconds=60):
            a_filter(inline)
            upset()
            time.sleep(3)
            a_filter(inline)
    return sink.count(), feeding.sent


@scenario(Kind.FILTERED)
def standing_feeds(lab, protect):
    """A forged flood copies 20 standing feeds, half of which use a new port for each message"""
    ports = range(40_000, 41_000)
    feeds = [
        udp((address, port if n % 2 else ports[0]), (SERVER, SYSLOG), bytes(16))
        for port in ports
        for n, address in enumerate(honest(20))
    ]
    return feeds_in_a_flood(lab, protect(SHIPPED), feeds, 100)


@scenario(Kind.STATE_LOST)
def feed_through_a_restart(lab, protect):
    """`inline restart` in a flood that copies a feed of 2,000 messages a second, each from a new port"""
    inline = protect(SHIPPED)
    feed = [udp((honest(1)[0], port), (SERVER, SYSLOG), bytes(16)) for port in range(1024, 65_000)]
    return feeds_in_a_flood(lab, inline, feed, 2000, lambda: inline and inline.cli("restart"))


@scenario(Kind.STATE_LOST)
def feed_through_a_failover(lab, protect):
    """In such a flood, a gateway that knows nothing takes over a feed"""
    inline = protect(SHIPPED)

    def fail_over():
        if inline:
            inline.stop()
            shutil.rmtree(inline.state_dir)
            lab.gateway.run("conntrack -F")
            inline.start()

    # What a host that never sends is getting when Inline starts would be taken for usual, and pass.
    with Flood(lab.server, [udp((SERVER, 7), (plan.CLIENT.v4, 7), b"")], rate=20, seconds=120):
        return feeds_in_a_flood(lab, inline, sockets(honest(1), SYSLOG, 16), 2000, fail_over)


@scenario(Kind.FILTERED)
def peers_that_retry_slowly(lab, protect):
    """New WireGuard peers, who try again after 5 s, in a flood that copies them"""
    peers = Echoes(
        lab.client, lab.server, SERVER, WIREGUARD, tries=2, wait=5, every=10, sources=from_everywhere()
    )
    return under(forged(WIREGUARD, count=12 * RATE), lab, protect(SHIPPED), peers, seconds=2)


@scenario(Kind.FILTERED)
def trunks_after_one_burst(lab, protect):
    """SIP trunks send INVITEs, some in fragments, after one burst of 3,000 forged packets like them"""
    inline, random = protect(SHIPPED), Random(1)
    sink, _ = Sink(lab.server, f"-s {HONEST}"), Sink(lab.server, "-p udp")
    burst = [udp((address_in(plan.SILENT.v4, random), SIP), (SERVER, 5080), bytes(2000)) for _ in range(1500)]
    Flood(
        lab.client,
        [part for n, each in enumerate(burst) for part in fragments(each, n + 1)],
        rate=100_000,
        seconds=0.03,
    ).wait()
    invites = [
        udp((address, SIP), (SERVER, 5080), bytes((900, 2000)[n % 2])) for n, address in enumerate(honest(30))
    ]
    parts = [part for n, each in enumerate(invites) for part in fragments(each, n + 1)]
    return no_attack(inline, delivered(lab, sink, parts, len(parts) / 3, 3))


@scenario(Kind.FILTERED)
def services_under_a_carpet(lab, protect):
    """Strangers send once to six services of a /24, each address of which gets 100 forged packets a second"""
    inline, random = protect(SHIPPED), Random(1)
    sink, _ = Sink(lab.server, f"-s {HONEST}"), Sink(lab.server, "-p udp")
    places = itertools.cycle((f"198.51.100.{10 + n}", 20_000 + 1000 * n) for n in range(6))
    messages = [udp((address, 40_000), next(places), bytes(100)) for address in honest(5000)]

    def anywhere(network):
        return address_in(network, random), any_port(random)

    carpet = [udp(anywhere(plan.SILENT.v4), anywhere("198.51.100.0/24"), bytes(100)) for _ in range(200_000)]
    with Flood(lab.client, messages, rate=60, seconds=60) as sending:
        time.sleep(3)
        # Two senders, since one may not reach the rate.
        with (
            Flood(lab.client, carpet[::2], rate=12_800, seconds=8),
            Flood(lab.client, carpet[1::2], rate=12_800, seconds=8),
        ):
            a_filter(inline)
            time.sleep(3)
    return sink.count(), sending.sent


def beside_a_botnet(lab, protect, rules, port):
    """The link to the host carries 50 Mbit/s. Counts a feed and clients from 3 s after the flood begins."""
    lab.gateway.run("tc qdisc add dev lan root tbf rate 50mbit burst 64kb limit 256kb")
    inline, sink = protect(rules), Sink(lab.server, f"-s {HONEST} -p udp --dport {VIDEO}")
    Sink(lab.server, f"-s {plan.SILENT.v4}")
    bots = sockets([f"198.19.0.{n}" for n in range(250)], port, 1316)
    # Long datagrams, because a link that is full still finds room for short ones.
    with (
        Echoes(lab.client, lab.server, SERVER, 27015, flows=20, size=1316) as players,
        Flood(lab.client, sockets(honest(4), VIDEO, 1316), rate=1000, seconds=60),
        running(players),
    ):
        time.sleep(15)  # or the flood's own first seconds would be much of what the game usually answers
        with Flood(lab.client, bots, rate=12_000, seconds=30):
            time.sleep(3)
            first, offered, arrived = (
                players.tried,
                Sink(lab.gateway, f"-s {HONEST} -p udp", ""),
                sink.count(),
            )
            before = offered.count()
            time.sleep(4)
            arrived, feed, last = sink.count() - arrived, offered.count() - before, players.tried
            time.sleep(0.2)
    assert not inline or [each["vector"] for each in inline.json("attacks")] == ["UDP flood"]
    return min(
        (min(arrived, feed), feed),
        (players.served_among(range(first, last)), last - first),
        key=lambda each: each[0] / each[1],
    )


@scenario(Kind.FILTERED, rescues=True)
def botnet_that_starves_a_game(lab, protect):
    """250 steady senders overfill a link; the worse off of a game's players and an older feed"""
    return beside_a_botnet(lab, protect, SHIPPED, BOTS)


@scenario(Kind.FILTERED, rescues=True)
def botnet_over_the_capacity(lab, protect):
    """The same at the feed's own port, with `capacity_megabits` set"""
    return beside_a_botnet(
        lab, protect, SHIPPED.replace("capacity_megabits = 0", "capacity_megabits = 50"), VIDEO
    )
