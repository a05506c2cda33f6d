"""From the guards' counters to one record, in virtual time."""

import json
from random import Random

import pytest

from inline.attacks.merger import MAX_UNDER_WAY, MAX_VECTORS, Merger
from inline.attacks.record import MAX_ROWS
from inline.engine.attack_counter import AttackCounter, AttackReport
from inline.engine.dns.reasons import RESPONSE_RATE
from inline.engine.journal import Journal
from inline.engine.outcome import ACCEPTED
from inline.units import SECOND

SERVER = "198.51.100.50"
DROPPED = RESPONSE_RATE.dropped


def ns(seconds):
    return round(seconds * SECOND)


class Gateway:
    def __init__(self):
        self.merger = Merger()
        self.changes = []

    def send(self, report, at, worker="w"):
        as_sent = AttackReport(*json.loads(json.dumps(report)))
        self.changes += self.merger.receive(worker, [as_sent], ns(at))
        self.tick(at)

    def tick(self, at):
        self.changes += self.merger.tick(ns(at))

    def flood(self, kind, target, since, until, *, worker="w", rate=1000, dropped=0, ends=False, **options):
        counter = AttackCounter(kind, target, options.pop("protocol", "tcp"), **options)
        counter.add(round(rate * (until - since)), round(60 * rate * (until - since)), ns(since), ns(until))
        if dropped:
            counter.add_drops(dropped, "filter", True, ns(since), ns(until))
        self.send(counter.report(ns(until + 1), is_over=ends), until + 1, worker)

    def under_way(self):
        return [attack.to_json() for attack in self.merger.under_way()]


@pytest.fixture
def gateway():
    return Gateway()


def test_times_are_those_of_the_flood_and_not_of_its_detection_or_the_hold(gateway):
    journal, counter = Journal(), AttackCounter("syn_flood", f"{SERVER}:80", "tcp")
    for millisecond in range(100_000, 130_000):
        at = millisecond / 1000
        if 102.3 <= at < 108.3:
            counter.count(60, DROPPED, ns(at))
        elif millisecond % 100 == 0:
            counter.count(60, ACCEPTED, ns(at))
        if millisecond == 106_000:
            journal.start_attack(counter, "unfinished", ns(at))
        if millisecond == 129_999:
            journal.end_attack(counter, "", ns(at))
        for report in journal.take_attack_reports(ns(at)):
            gateway.send(report, at)
    assert [change.what for change in gateway.changes] == ["attack_started", "attack_ended"]
    attack = gateway.changes[0].attack.to_json()
    assert (attack["started"], attack["ended"]) == pytest.approx((102.3, 108.3), abs=0.15)
    assert (attack["peak_packets_per_second"], attack["peak_bits_per_second"]) == (1000, 480_000)
    assert attack["packets"] == pytest.approx(6000, abs=5)
    assert (attack["dropped"], attack["stopped_by"]) == (6000, {"dns_response_rate": 6000})


def test_report_only_counts_what_would_be_dropped(gateway):
    counter = AttackCounter("dns_flood", SERVER, "udp")
    for _ in range(70):
        counter.count(60, RESPONSE_RATE.reported, ns(1))
    gateway.send(counter.report(ns(2)), 2)
    [attack] = gateway.under_way()
    assert (attack["dropped"], attack["would_drop"], attack["ended"]) == (0, 70, None)


def test_workers_add_up_and_the_flood_guard_counts_nothing_twice(gateway):
    for worker in ("tcp-0", "tcp-1"):
        gateway.flood("syn_flood", f"{SERVER}:80", 10, 14, worker=worker, rate=500, dropped=1900)
    gateway.flood("syn_flood", SERVER, 10, 14, worker="floods", rate=1000, sees_all=True)
    [attack] = gateway.under_way()
    assert (attack["target"], attack["dropped"]) == (f"{SERVER}:80", 3800)
    assert attack["packets"] == pytest.approx(4000, abs=2)  # polls are spread over whole packets
    assert attack["peak_packets_per_second"] == pytest.approx(1000, rel=0.02)
    assert [(each["name"], each["packets"]) for each in attack["vectors"]] == [("SYN flood", 4000)]


def test_strays_take_the_flood_guards_name_and_vectors_share_a_record(gateway):
    gateway.flood("stray_flood", "[2001:db8::1]:80", 10, 12, rate=2000)
    gateway.flood("ack_flood", "2001:db8::1", 10, 12, sees_all=True, rate=1900)
    gateway.flood("udp_flood", "2001:db8::1", 10, 12, sees_all=True, protocol="udp")
    [attack] = gateway.under_way()
    assert (attack["kind"], attack["vector"], attack["target"]) == (
        "ack_flood",
        "ACK flood, UDP flood",
        "2001:db8::1",
    )


@pytest.mark.parametrize(
    ("estimate", "protocol", "rate"), [(1150, "tcp", 1000), (2000, "tcp", 2000), (900, "udp", 1900)]
)
def test_a_count_replaces_an_estimate_of_the_same_packets(gateway, estimate, protocol, rate):
    gateway.flood("flood", SERVER, 10, 20, worker="floods", rate=estimate, protocol=protocol, sees_all=True)
    gateway.flood("syn_flood", f"{SERVER}:80", 10, 20, rate=1000)
    [attack] = gateway.under_way()
    assert attack["packets"] == 10 * rate
    assert attack["peak_packets_per_second"] == pytest.approx(rate, rel=0.01)


def test_a_rationed_port_is_not_taken_for_that_of_a_reflection(gateway):
    gateway.flood("udp_request_flood", f"{SERVER}:27020", 10, 12, protocol="udp", sees_all=True)
    gateway.flood("ntp_reflection", SERVER, 10, 12, protocol="udp", sees_all=True)
    assert [(each["target"], each["packets"]) for each in gateway.under_way()] == [(SERVER, 4000)]


def test_carpet_is_one_attack_and_hides_no_other(gateway):
    for host in range(1, 254):
        gateway.flood("syn_flood", f"198.51.100.{host * 7 % 254}:80", 10, 12, rate=40)
    gateway.flood("dns_flood", SERVER, 10, 12, protocol="udp")
    carpet, other = gateway.under_way()
    assert (carpet["target"], carpet["packets"], other["target"]) == ("198.51.100.0/24", 253 * 80, SERVER)
    assert len(carpet["vectors"]) == MAX_VECTORS
    ended = [change.attack for change in gateway.changes if change.what == "attack_ended"]
    assert [attack.merged_into for attack in ended] == [carpet["id"]] * 2


def test_two_neighbours_are_two_attacks_until_their_network_is_named(gateway):
    gateway.flood("syn_flood", "198.51.100.1:80", 10, 12)
    gateway.flood("syn_flood", "198.51.100.2:80", 10, 12)
    assert len(gateway.under_way()) == 2
    gateway.flood("syn_flood", "198.51.100.0/24", 10, 12, rate=3000, sees_all=True)
    assert [(each["target"], each["packets"]) for each in gateway.under_way()] == [("198.51.100.0/24", 6000)]


def test_night_of_pulses_starts_twice_and_ends_twice(gateway):
    for minute in range(0, 480, 2):
        gateway.flood("udp_flood", SERVER, 60 * minute, 60 * minute + 5, ends=True)
        gateway.tick(60 * minute + 119)
    gateway.tick(60 * 490)
    assert [change.what for change in gateway.changes] == ["attack_started", "attack_ended"] * 2
    [attack] = {change.attack.id: change.attack for change in gateway.changes}.values()
    assert (attack.pulses, attack.ended, attack.to_json()["packets"]) == (240, 60 * 478 + 5, 240 * 5000)
    assert len(attack.timeline.rows) <= MAX_ROWS


def test_dead_workers_successor_carries_the_attack_on_and_silence_ends_it(gateway):
    gateway.flood("syn_flood", SERVER, 10, 12, worker="old")
    gateway.flood("syn_flood", SERVER, 13, 18, worker="new")
    gateway.tick(28)
    assert len(gateway.under_way()) == 1
    gateway.tick(30)
    assert [(change.what, change.attack.ended) for change in gateway.changes[1:]] == [("attack_ended", 18)]


@pytest.mark.parametrize(("rate", "last_seen"), [(100, 16), (10_000, 30)], ids=["honest", "the flood"])
def test_after_a_restart_only_the_flood_itself_lengthens_the_attack(gateway, rate, last_seen):
    gateway.flood("syn_flood", SERVER, 10, 16, rate=10_000)
    gateway.merger.finish()
    gateway.flood("syn_flood", SERVER, 18, 30, rate=rate)
    assert [each["last_seen"] for each in gateway.under_way()] == [last_seen]


def test_filters_are_remembered_after_they_are_lifted(gateway):
    counter = AttackCounter("udp_flood", SERVER, "udp")
    for at, port in ((1, 123), (2, 161)):
        counter.filters = [{"source_ports": [port]}]
        gateway.send(counter.report(ns(at)), at)
    assert gateway.under_way()[0]["filters"] == [
        {"source_ports": [161], "in_force": True},
        {"source_ports": [123], "in_force": False},
    ]


def test_attacks_under_way_are_capped(gateway):
    for zone in range(MAX_UNDER_WAY + 5):
        gateway.flood("nxdomain_surge", f"zone{zone}.test", 1, 2)
    assert len(gateway.under_way()) == MAX_UNDER_WAY


@pytest.mark.parametrize("order", [1, -1], ids=["fragments first", "datagrams first"])
def test_fragments_at_the_public_address_join_the_attack_on_the_inner_one(gateway, order):
    fragments = AttackCounter("fragment_flood", "203.0.113.5", "udp")
    datagrams = AttackCounter("dns_reflection", SERVER, "udp")
    datagrams.public_address = "203.0.113.5"
    for counter in (fragments, datagrams)[::order]:
        counter.add(100, 6000, ns(1), ns(2))
        gateway.send(counter.report(ns(3)), 3)
    [attack] = gateway.under_way()
    assert (attack["target"], attack["public_address"], attack["packets"]) == (SERVER, "203.0.113.5", 200)


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_reports_loses_no_packet_and_ends_what_it_started(gateway, seed):
    random = Random(seed)
    targets = [
        f"198.51.{net}.{host}" for net in (100, 101) for host in ("1", "1:80", "2", "9", "77:443", "0/24")
    ]
    targets += [
        "198.51.0.0/16",
        "2001:db8::1",
        "[2001:db8::2]:80",
        "2001:db8::/64",
        "example.test",
        "203.0.113.5",
    ]
    at = 0
    for _ in range(100):
        at += random.choice((0, 0, 1, 7, 30, 2000))
        kind, protocol = random.choice((("syn_flood", "tcp"), ("stray_flood", "tcp"), ("udp_flood", "udp")))
        counter = AttackCounter(kind, random.choice(targets), protocol)
        counter.public_address = "203.0.113.5" if counter.target.endswith(".9") else ""
        counter.add(1600, 0, ns(at), ns(at + 1))
        gateway.send(counter.report(ns(at + 2), random.random() < 0.3), at + 2)
    gateway.changes += gateway.merger.finish()
    records = {id(change.attack): change.attack for change in gateway.changes}.values()
    assert sum(each.to_json()["packets"] for each in records if not each.merged_into) == 160_000
    for each in records:
        told = [change.what for change in gateway.changes if change.attack is each]
        assert told == ["attack_started", "attack_ended"] * (len(told) // 2) and each.started <= each.ended
