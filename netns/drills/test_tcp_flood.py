"""Real clients and a real nginx, during floods."""

import socket
import time
from contextlib import ExitStack
from ipaddress import ip_address, ip_network
from random import Random

import pytest

from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from inline.lab.link import Flood, Link, addresses, parts, send
from inline.lab.stamp import tcp
from netns import forged
from netns.syn_flood import (
    BACKLOG,
    Arrivals,
    behind_a_firewall,
    fetch,
    repeated,
    start_server,
    strangers,
    syn_flood,
    visit,
)

RULES = "[tcp]\nmax_half_open = 128\n"


def members(lab, name):
    return lab.gateway.run("ipset", "save", f"inline-{name}").stdout.count("\nadd ")


def wait_for_member(lab, name):
    wait_for(lambda: members(lab, name), f"a service in the set {name}")


def test_undefended_the_flood_shuts_clients_out(lab):
    start_server(lab.server)
    send(lab.client, forged.segments(2 * BACKLOG))
    assert visit(lab.client, strangers(20, 4), patience=0.5).served == []


def test_clients_keep_connecting_during_a_syn_flood(lab, run_inline, version):
    start_server(lab.server)
    arrivals, inline = Arrivals(lab.server), run_inline(RULES)
    regulars = strangers(100, version)
    assert visit(lab.client, regulars, over=0.2).at_once() == 1
    with syn_flood(lab, version) as flood:
        wait_for(lambda: "syn_retry" in inline.process.log, "the defence")
        returning = visit(lab.client, regulars * 2, over=1)
        first_time = visit(lab.client, strangers(200, version), over=1)
        all_at_once = visit(lab.client, strangers(1, version) * 24)
        wait_for(lambda: inline.metric("inline_attacks") == 1, "the attack to be declared")
    assert returning.at_once() >= 0.99
    assert first_time.within(3) >= 0.99
    assert all_at_once.within(3) == 1
    assert arrivals.count() < flood.sent / 100


def test_behind_dnat_and_a_firewall_two_workers_challenge_strangers_from_the_public_address(lab, run_inline):
    start_server(lab.server)
    public, arrivals = behind_a_firewall(lab), Arrivals(lab.server)
    run_inline("[gateway]\nworkers = 2\n" + RULES)
    with Link(lab.client) as link:
        for version in (4, 6):
            server, regulars = public.of(version), strangers(10, version)
            assert visit(lab.client, regulars, server=server).at_once() == 1
            with Flood(lab.client, forged.segments(9000, server), rate=1000, seconds=30) as flood:
                listed = f"ipset save inline-challenging{version}"
                wait_for(lambda: f" {server}," in lab.gateway.run(listed).stdout, "challenges")  # noqa: B023
                assert visit(lab.client, regulars, server=server).at_once() == 1
                first_time = visit(lab.client, strangers(20, version), over=0.2, server=server)
            # A plain repeat would take a second.
            assert first_time.within(0.9) >= 0.9 and first_time.within(3) == 1
            silent = ip_network(plan.SILENT.of(version))
            replies = [each for each in link.take() if ip_address(addresses(each)[1]) in silent]
            challenges = [each for each in replies if len(parts(each)[2]) == 20]
            assert 0 < len(challenges) <= flood.sent
    assert arrivals.count() < 2 * (128 + 16)


@pytest.mark.parametrize("place", ["behind DNAT", "on the gateway"])
def test_a_server_without_cookies_gets_back_the_room_that_spare_syns_took(lab, run_inline, place):
    host = lab.server if place == "behind DNAT" else lab.gateway
    start_server(host, backlog=64)
    server = behind_a_firewall(lab).v4 if host is lab.server else plan.GATEWAY_LAN.v4
    inline = run_inline("[tcp]\nmax_half_open = 32")

    def held():
        return host.run("ss -Htn state syn-recv").stdout.count("\n")

    with Flood(lab.client, repeated(forged.segments(1500, server), 100, 4), rate=400, seconds=30):
        wait_for(lambda: inline.metric("inline_verdicts_total", reason="tcp_abandoned") > 10, "resets")
        wait_for(
            lambda: held() <= 32 + 16 + 4, "the alert's, the quotas' and the probes' alone to be left", 4
        )


def test_no_challenge_goes_in_the_clear_where_an_ipsec_policy_would_encrypt(lab, run_inline, version):
    server, (tunnelled, plain) = plan.SERVER.of(version), strangers(2, version)
    tunnel = f"tmpl src {plan.GATEWAY_WAN.of(version)} dst {plan.CLIENT.of(version)} proto esp mode tunnel"
    run_inline("[tcp]\nsyn_challenge = 3")
    lab.gateway.run(f"ip xfrm policy add src {plan.SERVERS.of(version)} dst {tunnelled} dir out {tunnel}")
    with Link(lab.client) as link:
        for number, client in enumerate((tunnelled, plain)):
            link.send(tcp((client, 2000), (server, 80), "S", number))
        challenges = wait_for(link.take, "a challenge")
    assert [str(ip_address(addresses(each)[1])) for each in challenges] == [plain]


def test_two_workers_let_no_more_through_than_one_and_log_one_attack(lab, run_inline):
    start_server(lab.server)
    arrivals, inline = Arrivals(lab.server), run_inline("[gateway]\nworkers = 2\n" + RULES)
    send(lab.client, forged.segments(2000), rate=10_000)
    assert visit(lab.client, [f"198.18.{prefix}.200" for prefix in range(100, 120)]).within(3) == 1
    wait_for(lambda: "attack started" in inline.process.log, "the attack to be declared")
    assert 64 <= arrivals.count() <= 128 + 4
    assert inline.process.log.count("attack started") == 1


@pytest.mark.parametrize("times", [1, 2], ids=["plain", "repeating"])
def test_with_syn_proxy_strangers_connect_at_once(lab, run_inline, version, times):
    start_server(lab.server)
    arrivals = Arrivals(lab.server)
    run_inline(RULES + "syn_proxy = 1")
    with syn_flood(lab, version, times=times) as flood:
        wait_for_member(lab, f"synproxy{version}")
        first_time = visit(lab.client, strangers(200, version), over=2)
    assert first_time.at_once() >= 0.99
    assert first_time.within(3) >= 0.99
    assert arrivals.count() < flood.sent / 100


def test_syn_proxy_comes_and_goes_under_live_connections_and_behind_the_firewall(lab, run_inline):
    start_server(lab.server)
    barred = strangers(1, 4)
    lab.gateway.run(f"iptables -A FORWARD -s {barred[0]} -j DROP")
    older_than_inline = lab.client.connect(plan.SERVER.v4, 80)
    inline = run_inline(RULES + "syn_proxy = 1\nhold = 1\ntimeouts = { synrecv = 6, synack = 6 }")
    before = [lab.client.connect(plan.SERVER.v4, 80) for _ in range(10)]

    send(lab.client, forged.segments(500))
    wait_for_member(lab, "synproxy4")
    during = [lab.client.connect(plan.SERVER.v4, 80) for _ in range(10)]
    assert inline.metric("inline_tcp_handshakes_total", stage="begun") <= 10 + 128
    assert visit(lab.client, barred, patience=0.5).served == []
    wait_for_member(lab, "strays4")
    assert all(map(fetch, [older_than_inline, *before]))

    wait_for(lambda: not members(lab, "synproxy4"), "the service to be taken back")
    assert visit(lab.client, strangers(10, 4)).at_once() == 1
    assert [inline.process.log.count(f"attack {each}") for each in ("started", "ended")] == [1, 1]
    inline.write_rules(RULES + "syn_proxy = 1\nsyn_proxy_mss = 1400")
    inline.cli("reload")
    assert all(map(fetch, during[:5]))
    inline.process.kill()
    assert all(map(fetch, during[5:]))


def test_syn_proxy_for_a_server_on_the_gateway_and_for_ports_used_again(lab, run_inline, version):
    start_server(lab.gateway)
    arrivals, server = Arrivals(lab.gateway), plan.GATEWAY_LAN.of(version)
    run_inline(RULES + "syn_proxy = 3")
    send(lab.client, forged.segments(2 * BACKLOG, server))
    assert arrivals.count() == 2 * BACKLOG
    for _ in range(20):
        with lab.client.entered(), socket.socket(socket.AF_INET6 if version == 6 else socket.AF_INET) as sock:
            sock.settimeout(5)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((plan.CLIENT.of(version), 20_000))
            wait_for(lambda sock=sock: sock.connect_ex((server, 80)) == 0, "the port to be free", 5)
            assert fetch(sock)
            assert sock.recv(1) == b""


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (lambda lab: lab.gateway.iptables("-P FORWARD DROP"), "before it reaches the proxy"),
        (lambda lab: lab.gateway.iptables("-A FORWARD -m conntrack --ctstate NEW -j DROP"), "would bypass"),
        (lambda lab: lab.dnat(80), "could not translate"),
    ],
    ids=["closed", "stateful", "dnat"],
)
def test_syn_proxy_refuses_a_host_where_it_cannot_work(lab, prepare, reason):
    prepare(lab)
    refusal = Inline(lab.gateway, RULES + "syn_proxy = 1").cli("run", check=False)
    assert refusal.returncode == 1
    assert reason in refusal.stderr
    assert "INLINE" not in lab.gateway.run("iptables-save").stdout


@pytest.mark.parametrize(("flags", "version"), [("A", 4), ("R", 6), ("SA", 4)])
def test_a_flood_of_strays_is_dropped_in_the_kernel(lab, run_inline, flags, version):
    start_server(lab.server)
    arrivals, server = Arrivals(lab.server, flags=""), plan.SERVER.of(version)
    strays = forged.segments(5000, server, flags=flags)
    inline = run_inline(RULES + "strays_per_second = 200")
    with lab.client.connect(server, 80) as working, Flood(lab.client, strays, rate=10_000, seconds=30):
        wait_for_member(lab, f"strays{version}")
        # The queue must empty, and as the ACKs come round again each has one chance.
        wait_for(lambda: arrivals.count() == (time.sleep(0.6) or arrivals.count()), "none to arrive", 4)
        before = arrivals.count()
        assert visit(lab.client, strangers(20, version), over=0.5).at_once() == 1
        assert arrivals.count() == before
        assert fetch(working)
    assert [attack["kind"] for attack in inline.json("status")["attacks"]] == ["stray_flood"]


def test_a_carpet_and_idle_sockets_leave_clients_served_and_a_servers_own_calls_alone(lab, run_inline):
    start_server(lab.server)
    inline, random = run_inline(RULES + 'ports = "all"\nmax_open_per_client = 5'), Random(1)
    with lab.client.listen("::", 443), lab.server.connect(plan.CLIENT.v4, 443):
        assert inline.metric("inline_queue_received_packets_total") == 0

    with ExitStack() as idle:
        held = [idle.enter_context(lab.client.connect(plan.SERVER.v4, 80)) for _ in range(5)]
        wait_for(lambda: inline.metric("inline_tcp_handshakes_total", stage="proven") == 5, "the proofs")
        assert visit(lab.client, [plan.CLIENT.v4], patience=0.2).served == []
        assert "tcp_max_open" in inline.cli("why", plan.CLIENT.v4, "--json").stdout
        assert all(map(fetch, held))
    assert visit(lab.client, [plan.CLIENT.v4]).within(3) == 1

    hosts = [f"198.51.100.{number}" for number in range(2, 255)]
    carpet = [syn for seed in range(5000) for syn in forged.segments(1, random.choice(hosts), seed=seed)]
    with Flood(lab.client, carpet, rate=600, seconds=30):
        wait_for(lambda: "attack started" in inline.process.log, "the attack")
        assert visit(lab.client, strangers(24, 4)).within(3) == 1
    assert [attack["target"] for attack in inline.json("status")["attacks"]] == [plan.SERVERS.v4]


def test_real_hosts_are_held_to_the_rate_of_their_prefix(lab, run_inline):
    start_server(lab.server)
    inline = run_inline(RULES + "connections_per_second = 1\nconnection_burst = 10")
    sources, started = [f"203.0.113.{host}" for host in range(1, 41)], time.monotonic()
    served = sum(len(visit(lab.client, [source], patience=0.03).served) for source in sources)
    assert served <= 11 + time.monotonic() - started
    assert inline.metric("inline_verdicts_total", reason="tcp_connection_rate") > 0
    assert visit(lab.client, strangers(5, 4)).at_once() == 1


def test_drop_packet_mode_3_drops_one_new_connection_in_am_droprate(lab, run_inline, version):
    arrivals = Arrivals(lab.server)
    inline = run_inline("[tcp]\ndrop_packet = 3\nam_droprate = 5")
    send(lab.client, forged.segments(500, plan.SERVER.of(version)), rate=5000)
    wait_for(lambda: inline.metric("inline_verdicts_total", reason="tcp_drop_packet") == 100, "100 drops")
    wait_for(lambda: arrivals.count() == 400, "the rest to arrive")
    assert inline.metric("inline_tcp_drop_rate") == 5
