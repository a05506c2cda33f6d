"""The morning after: what was recorded of a flood, and who was told."""

import os
import signal
import time

import pytest

from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood, send
from inline.lab.traffic.generate import flood_packets
from netns import forged
from netns.faults import paused, status, worker_pids
from netns.lookups import look_up
from netns.receiver import Receiver
from netns.servers import start_bind
from tests.replay.files import read_frames

FLOODS = "evidence.packets = 100\n[floods]\npackets_per_second = 300\n"


def reflection(target):
    return list(flood_packets("ntp-reflection", 2000, target=target))


def test_flood_is_notified_and_outlives_a_crash_as_one_attack(lab, run_inline):
    lab.gateway.run(f"iptables -t nat -A PREROUTING -d {plan.GATEWAY_WAN.v4} -j DNAT --to {plan.SERVER.v4}")
    lab.gateway.iptables("-P FORWARD DROP")
    receiver = Receiver(lab)
    inline = run_inline(FLOODS + receiver.rules)
    with Flood(lab.client, reflection(plan.GATEWAY_WAN), rate=2000, seconds=120):
        told = receiver.wait_for("attack_started")["attack"]
        wait_for(lambda: "saved a sample" in inline.process.log, "evidence")
        now = wait_for(lambda: (found := status(inline))["verdicts"]["drop"] > 500 and found, "drops")
        wait_for(lambda: b".pcap" in next(inline.state_dir.glob("attacks/*.json")).read_bytes(), "the record")
        assert "Attacks on it" in inline.cli("why", plan.GATEWAY_WAN.v4).stdout
        inline.process.kill()
        inline.process.wait()
    assert (told["vector"], told["target"]) == ("NTP reflection", plan.SERVER.v4)
    assert now["reasons"]["flood_filter"] == now["dropped_by_kernel"] == now["verdicts"]["drop"]

    [down] = inline.json("attacks", "--since", "1h")
    assert (down["id"], down["cut_short"], down["public_address"]) == (told["id"], True, plan.GATEWAY_WAN.v4)
    assert down["started"] < down["ended"] and 0 < down["dropped"] <= down["packets"]
    assert [123] in [each.get("source_ports") for each in down["filters"]]
    assert len(list(read_frames([inline.state_dir / down["evidence"][0]]))) > 0

    inline.start()
    wait_for(lambda: receiver.faults() == ["crashed"], "the crash to be told")
    assert inline.stop() == 0
    assert receiver.faults() == ["crashed", "stopped"]
    assert [len(receiver.events(name)) for name in ("attack_started", "attack_ended")] == [1, 1]
    assert [(each["id"], each["ended"]) for each in inline.json("attacks")] == [(told["id"], down["ended"])]


def test_overload_a_dead_worker_and_flushed_chains_are_faults(lab, run_inline):
    receiver = Receiver(lab)
    inline = run_inline("gateway.queue_length = 100\ndns.requests_per_second = 5000\n" + receiver.rules)
    with lab.server.listen("::", 53, udp=True), paused(inline.process.pid, worker_pids(inline)["dns-0"]):
        send(lab.client, forged.queries(1000, "www.example.test"))
    wait_for(lambda: "overloaded" in receiver.faults(), "the overload to be told")
    os.kill(worker_pids(inline)["dns-0"], signal.SIGKILL)
    lab.gateway.iptables("-t security -F")
    wait_for(lambda: {"worker_down", "chains_changed"} < set(receiver.faults()), "the other faults")
    assert "fault: overloaded: worker dns-0 cannot keep up" in inline.process.log
    assert inline.metric("inline_faults_total") == 3
    assert "FAULTS" in inline.cli("status").stdout


@pytest.mark.long
def test_syn_flood_that_two_guards_see_behind_dnat_is_one_attack(lab, run_inline):
    public, receiver = lab.dnat(80), Receiver(lab)
    inline = run_inline(FLOODS + "[tcp]\nmax_half_open = 64\n" + receiver.rules)
    with lab.server.listen("::", 80):
        sent = send(lab.client, forged.segments(12_000, public.v4), rate=2000)
        attack = receiver.wait_for("attack_ended", 90)["attack"]
    assert (attack["kind"], attack["target"]) == ("syn_flood", f"{plan.SERVER.v4}:80")
    assert attack["public_address"] == public.v4
    assert attack["packets"] == pytest.approx(sent, rel=0.2)
    assert [each["id"] for each in inline.json("attacks")] == [attack["id"]]
    assert len(receiver.events("attack_started")) == inline.process.log.count("attack started") == 1


@pytest.mark.long
@pytest.mark.parametrize("kind", ["syn-carpet", "udp-carpet"])
def test_carpet_is_one_notification(lab, run_inline, kind):
    receiver = Receiver(lab)
    rules = "[floods]\nnetwork_packets_per_second = 2000\n[tcp]\nmax_half_open = 64\n"
    inline = run_inline(rules + receiver.rules)
    with lab.server.listen("::", 80), lab.server.listen("::", 443):
        send(lab.client, list(flood_packets(kind, 40_000, target=plan.SERVERS)), rate=5000)
    assert [event["attack"]["address"] for event in receiver.events("attack_started")] == [plan.SERVERS.v4]
    assert len(inline.json("attacks")) == 1


@pytest.mark.long
def test_report_only_shows_what_would_be_dropped(lab, run_inline):
    inline = run_inline(FLOODS, "--report-only")
    with Flood(lab.client, reflection(plan.SERVER), rate=2000, seconds=120):
        now = wait_for(lambda: (found := status(inline))["would_drop"] > 2000 and found, "the estimate")
        assert "would drop" in inline.cli("status").stdout
    assert now["verdicts"]["drop"] == now["attacks"][0]["dropped"] == 0 < now["attacks"][0]["would_drop"]


@pytest.mark.long
def test_public_address_is_known_without_the_flood_guard(lab, run_inline, version):
    public, receiver = lab.dnat(80).of(version), Receiver(lab)
    run_inline("[tcp]\nmax_half_open = 64\n" + receiver.rules)
    with lab.server.listen("::", 80), Flood(lab.client, forged.segments(5000, public), rate=1000, seconds=60):
        assert receiver.wait_for("attack_started")["attack"]["public_address"] == public


@pytest.mark.long
@pytest.mark.parametrize(
    ("rules", "packets"),
    [
        ("dns.requests_per_second = 5", lambda: forged.queries(100, "example.test", sources="198.19.5.0/24")),
        ("tcp.strays_per_second = 100", lambda: forged.segments(14_000, flags="A")),
    ],
    ids=["offload", "strays"],
)
def test_what_the_kernel_drops_is_counted_and_is_in_the_evidence(lab, run_inline, rules, packets):
    inline = run_inline(rules)
    with lab.server.listen("::", 80), Flood(lab.client, packets(), rate=2000, seconds=7) as flood:
        sent = flood.wait()
    wait_for(lambda: "saved a sample" in inline.process.log, "evidence")
    wait_for(lambda: status(inline)["verdicts"]["drop"] > 0.8 * sent, "the kernel's drops")
    [attack] = wait_for(
        lambda: (found := inline.json("attacks"))[0]["dropped"] > 0.8 * sent and found, "them"
    )
    queued = inline.metric("inline_queue_received_packets_total")
    assert len(list(read_frames([inline.state_dir / attack["evidence"][0]]))) > queued


def test_evidence_of_a_reflection_holds_no_bystanders_lookup(lab, run_inline):
    start_bind(lab.server)
    inline = run_inline("evidence.packets = 200\ndns.responses_per_second = 20")
    flood = forged.queries(100, "large.example.test", "TXT", sources="198.19.5.0/24")
    with Flood(lab.client, flood, rate=500, seconds=60):
        wait_for(lambda: "attack started" in inline.process.log, "the attack")
        bystanders = [f"198.18.{network}.7" for network in range(60)]
        assert look_up(lab.client, bystanders, "www.example.test", "A", rate=200) == 60
        wait_for(lambda: "saved a sample" in inline.process.log, "evidence")
    [capture] = (inline.state_dir / "evidence").iterdir()
    assert capture.read_bytes().count(b"\x05large") >= 20 and b"\x03www" not in capture.read_bytes()


@pytest.mark.long
def test_restart_in_a_flood_is_no_break_and_no_fault(lab, run_inline):
    receiver = Receiver(lab)
    inline = run_inline(FLOODS + receiver.rules)
    with Flood(lab.client, reflection(plan.SERVER), rate=2000, seconds=120):
        started = receiver.wait_for("attack_started")["attack"]
        inline.cli("restart")
        wait_for(lambda: "attack goes on" in inline.process.log, "the new daemon to find it")
    ended = receiver.wait_for("attack_ended", 90)["attack"]
    assert (ended["id"], ended["cut_short"], receiver.faults()) == (started["id"], False, [])
    assert len(receiver.events("attack_started")) == len(inline.json("attacks")) == 1


@pytest.mark.long
def test_flood_at_the_gate_is_an_attack_like_any_other(lab, run_inline):
    receiver = Receiver(lab)
    site = '[[http.site]]\nnames = ["example.test"]\nchallenge = "auto"\nauto_requests_per_second = 10\n'
    inline = run_inline(site + receiver.rules)
    for number in range(3000):
        headers = (
            f"X-Client-IP: 198.18.0.{number % 200}\r\nX-Requested-Host: example.test\r\nX-Requested-Path: /"
        )
        with lab.gateway.connect("127.0.0.1", 8081) as gate:
            gate.sendall(f"GET /auth_request HTTP/1.0\r\n{headers}{number}\r\n\r\n".encode())
            gate.recv(4096)
    attack = receiver.wait_for("attack_started")["attack"]
    assert (attack["kind"], attack["target"], attack["address"]) == ("http_flood", "example.test", None)
    assert "requests a second" in inline.cli("attacks", "show", attack["id"]).stdout


@pytest.mark.long
def test_why_admits_the_delay_of_a_client_that_a_flood_has_long_outnumbered(lab, run_inline):
    inline = run_inline("[tcp]\nmax_half_open = 64\n")
    with lab.server.listen("::", 80), Flood(lab.client, forged.segments(30_000), rate=3000, seconds=120):
        wait_for(lambda: status(inline)["attacks"], "the attack")
        lab.client.connect(plan.SERVER.v4, 80, source="198.18.9.9", timeout=30).close()
        time.sleep(10)  # for 30,000 more forged sources
        client, stranger, server = (
            inline.cli("why", each).stdout for each in ("198.18.9.9", "198.18.9.8", plan.SERVER.v4)
        )
        assert status(inline)["heaviest"] == []
    assert "and delayed" in client or "may have been delayed, by tcp_syn" in client
    assert "may have been delayed, by tcp_syn" in stranger and plan.SERVER.v4 not in stranger
    assert "under way: SYN flood" in server and "Its clients meet these defences" in server


@pytest.mark.long
def test_syns_that_the_proxy_answers_count_as_dropped(lab, run_inline):
    inline = run_inline('[tcp]\nsyn_proxy = "always"\nmax_half_open = 64\n')
    with lab.server.listen("::", 80):
        sent = send(lab.client, forged.segments(12_000), rate=2000)
    assert status(inline)["reasons"]["tcp_syn_proxy"] == pytest.approx(sent, rel=0.1)
    assert inline.json("attacks")[0]["dropped"] == pytest.approx(sent, rel=0.2)


@pytest.mark.long
def test_an_attack_that_has_ended_stays_so_after_a_stop_and_a_start(lab, run_inline):
    inline = run_inline(FLOODS + "hold = 2\n[tcp]\nmax_half_open = 64\nhold = 2\n")
    with lab.server.listen("::", 80):
        send(lab.client, forged.segments(4000), rate=2000)
        wait_for(lambda: "attack ended" in inline.process.log, "the end", 60)
        before = inline.json("attacks")
        inline.stop()
        inline.start()
        time.sleep(2)  # for the new workers' first reports
        assert before[0]["ended"] and inline.json("attacks") == before
