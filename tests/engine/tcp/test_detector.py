"""Telling an attack from a crowd, replies that go around the gateway, and several workers."""

import pytest

from inline.engine.journal import Meter
from inline.engine.leases import Action
from inline.wire.address import address_of
from tests.engine.tcp.talk import ATTACK, CALM, CHALLENGE, RETRY, Call, Gateway, both_modes
from tests.packets import CLIENT, SERVER
from tests.script import ACCEPT, reported, rules_of


@both_modes
@pytest.mark.parametrize("version", [4, 6])
def test_the_defence_starts_at_once_and_the_attack_is_logged_once(live, version):
    gateway = Gateway(live=live)
    assert gateway.offer(gateway.strangers(100, version)) == {ACCEPT: 16, RETRY: 84}
    assert gateway.log() == ATTACK[:1]
    assert gateway.flood(20, version=version) == {RETRY: 1997, ACCEPT: 3}  # a probe every 5 s
    assert (gateway.log(), gateway.mode("syn_retry")) == (ATTACK, 2)
    gateway.wait(21)
    assert (gateway.log(), gateway.mode("syn_retry")) == (ATTACK + CALM, 1)
    gateway.connect(*gateway.strangers(1, version))


def test_only_the_attacked_service_is_defended():
    gateway = Gateway()
    gateway.flood(3)
    gateway.connect(Call("203.0.113.1", server_port=443))
    gateway.connect(Call("2001:db8:1::1"))
    assert [event.target for event in gateway.engine.journal.attacks.values()] == [f"{SERVER}:80"]


def test_a_flood_that_pauses_or_sinks_between_the_levels_is_one_attack():
    gateway = Gateway(max_half_open=200, calm_half_open=50, hold=20)
    gateway.flood(5)
    gateway.wait(20)
    gateway.flood(50, rate=10)
    assert gateway.log() == ATTACK
    fresh = Gateway(max_half_open=200, calm_half_open=50)
    assert fresh.flood(50, rate=10) == {ACCEPT: 500}


@pytest.mark.parametrize("patience", [1, 3])
def test_a_flash_crowd_loses_one_syn_and_is_no_attack(patience):
    gateway = Gateway()
    crowd = gateway.strangers(1000)
    assert gateway.offer(crowd) == {ACCEPT: 16, RETRY: 984}
    gateway.wait(0.2)
    gateway.passes(*(call.ack() for call in crowd[:16]))
    gateway.wait(patience - 0.2)
    assert gateway.offer(crowd[16:]) == {ACCEPT: 984}
    gateway.wait(0.2)
    gateway.passes(*(call.ack() for call in crowd[16:]))
    gateway.wait(11)
    assert gateway.log() == ["defence_on syn_retry", "defence_off syn_retry"]


def test_a_crowd_that_becomes_known_between_its_tries_is_no_attack():
    gateway = Gateway(syn_retry=3)
    gateway.offer(calls := [Call(port=port) for port in range(2000, 2060)])
    gateway.wait(1)
    assert gateway.offer(calls, finish=True) == {ACCEPT: 60}
    gateway.wait(8)
    assert gateway.log() == []


def test_steady_strangers_do_not_keep_the_defence_on_after_an_attack():
    gateway, waiting = Gateway(), []
    gateway.flood(3)
    for _ in range(25):
        gateway.offer(waiting, finish=True)
        waiting = gateway.strangers(50)
        verdicts = gateway.offer(waiting, finish=True)
        waiting *= RETRY in verdicts
        gateway.wait(1)
    assert gateway.log() == ATTACK + CALM


@pytest.mark.parametrize("keys", [{"live": False}, {"report_only": "true"}], ids=["replay", "report-only"])
def test_a_crowd_that_cannot_react_to_drops_is_no_attack_either(keys):
    gateway = Gateway(**keys)
    for call in (crowd := gateway.strangers(200)):
        gateway.send(call.syn())
    gateway.passes(*(packet for call in crowd for packet in (call.syn_ack(), call.ack())))
    gateway.wait(11)
    assert gateway.log() == ["defence_on syn_retry", "defence_off syn_retry"]
    assert gateway.metric("inline_tcp_handshakes_total", "proven") == 200


@pytest.mark.parametrize(
    "packets",
    [
        lambda call: [call.syn_ack(), call.blind_ack(), call.to_client("R", 900_000_000)],
        lambda call: [call.blind_ack(), call.syn_ack()],
        lambda call: [call.blind_ack(), call.to_client("R", 900_000_000)],
        lambda call: [call.syn_ack(), call.to_server("R"), call.syn_ack()],
        lambda call: [call.syn_ack(), call.to_server("F")],
    ],
    ids=["blind ack", "ack before the answer", "ack at a full backlog", "reset that goes astray", "fin"],
)
def test_no_forgeable_packet_hides_a_flood(packets):
    gateway, passed = Gateway(), 0
    for call in gateway.strangers(100):
        if gateway.send(call.syn()) == ACCEPT:
            gateway.passes(*packets(call))
            passed += 1
    gateway.wait(3)
    assert (passed, gateway.log()) == (16, ATTACK)


def test_drop_entry_does_not_hide_a_flood():
    gateway = Gateway("[tcp.timeouts]\nsynrecv = 1", drop_entry=3, max_table_size=16, max_half_open=64)
    assert gateway.flood(8, rate=10) == {ACCEPT: 64 + 1, RETRY: 15}


def test_calls_to_a_closed_port_are_no_attack():
    gateway = Gateway()
    gateway.passes(*(each for call in gateway.strangers(100) for each in (call.syn(), call.to_client("RA"))))
    gateway.wait(5)
    assert gateway.log() == []


def test_with_both_defences_off_an_attack_is_logged_and_nothing_is_dropped():
    gateway = Gateway(syn_retry=0, live=False)
    assert gateway.flood(5) == {ACCEPT: 500}
    gateway.passes(Call().ack())
    assert (gateway.log(), gateway.actions()) == (ATTACK[1:], set())


def test_an_attack_is_logged_when_syn_retry_is_always_on():
    gateway = Gateway(syn_retry=3)
    gateway.flood(5)
    assert gateway.log() == ATTACK[1:]


def test_mode_2_is_on_from_the_start_until_the_hold_time_passes():
    gateway = Gateway(syn_retry='"triggered"', hold=5)
    assert gateway.send(Call().syn()) == RETRY
    gateway.wait(5.1)
    gateway.connect(Call(port=40001))


def test_report_only_drops_nothing_and_orders_nothing():
    gateway = Gateway(report_only="true", syn_proxy=1)
    assert gateway.flood(5) == {ACCEPT: 16, reported("tcp_syn_retry"): 484}
    assert "attack_started syn_flood" in gateway.log()
    assert gateway.actions() == set()


def test_a_reload_keeps_the_attack_and_the_known_sources():
    gateway = Gateway()
    gateway.connect(Call())
    gateway.flood(3)
    gateway.engine.apply(rules_of("tcp = { max_half_open = 20, syn_challenge = 0, drop_packet = 0 }"))
    assert gateway.flood(1) == {RETRY: 99, ACCEPT: 1}
    gateway.connect(Call(port=40001))
    gateway.engine.apply(rules_of(""))
    assert gateway.flood(1) == {ACCEPT: 100}
    assert gateway.log()[:2] == ATTACK


def test_decoys_push_out_neither_an_attacked_service_nor_one_that_has_answered():
    gateway = Gateway(drop_packet=0, syn_retry=0)
    gateway.connect(Call(server_port=443))
    gateway.flood(3)
    for number, call in enumerate(gateway.strangers(5000, 6)):
        call.server = (f"2001:db8:53::1:{number:x}", 80)
        gateway.send(call.syn())
    assert gateway.metric("inline_table_entries", "tcp_services") == 4096
    assert "attack_ended syn_flood" not in gateway.log()
    gateway.engine.apply(rules_of("tcp = { syn_retry = 3, drop_packet = 0 }"))
    assert gateway.send(Call("203.0.113.1", server_port=443).syn()) == CHALLENGE


class TestRepliesAroundTheGateway:
    @staticmethod
    def connect_unseen(gateway, number):
        gateway.passes(*(each for call in gateway.strangers(number) for each in (call.syn(), call.ack())))

    @both_modes
    def test_finished_handshakes_are_no_flood_and_it_is_said_once(self, live):
        gateway = Gateway(secure_tcp=3, live=live)
        for _ in range(3):
            self.connect_unseen(gateway, 100)
            gateway.wait(1.5)
        assert gateway.log() == ["notice asymmetric_route"]
        assert gateway.states() == {"syn_recv": 100, "established": 200}
        assert gateway.metric("inline_table_entries", "tcp_known_good") == 0

    @both_modes
    def test_syn_retry_still_works_and_nothing_else_is_tried(self, live):
        gateway, call = Gateway(syn_proxy=1, live=live), Call()
        self.connect_unseen(gateway, 5)
        gateway.wait(2)
        assert [gateway.send(each.syn()) for each in gateway.strangers(100)].count(ACCEPT) == 16
        gateway.wait(3)
        assert gateway.send(call.syn()) == RETRY
        gateway.wait(1)
        gateway.passes(call.syn(), call.ack(), call.to_server("PA", payload=b"GET"), call.to_server("FA", 3))
        assert (gateway.log()[1:], gateway.actions()) == (ATTACK, set())

    def test_challenges_take_no_reset_from_its_connections(self):
        gateway = Gateway(syn_challenge=1)
        self.connect_unseen(gateway, 5)
        gateway.wait(2)
        assert [gateway.send(each.syn()) for each in gateway.strangers(17)][-1] == CHALLENGE
        assert gateway.engine.reply() and gateway.actions() == set()

    def test_silence_is_not_taken_for_it(self):
        gateway = Gateway()
        for call in gateway.strangers(100):
            gateway.send(call.syn())
        gateway.wait(5)
        assert gateway.log() == ATTACK

    @both_modes
    def test_forged_acks_finish_nothing_on_a_route_that_is_declared_symmetric(self, live):
        gateway = Gateway(symmetric="true", live=live)
        self.connect_unseen(gateway, 16)
        assert gateway.offer(gateway.strangers(50)) == {RETRY: 50}
        gateway.wait(5)
        assert gateway.log() == ATTACK

    def test_declaring_the_route_symmetric_brings_the_proxy_back_at_once(self):
        gateway = Gateway(syn_proxy=1)
        self.connect_unseen(gateway, 3)
        gateway.wait(2)
        gateway.flood(1)
        assert gateway.actions() == set()
        gateway.engine.apply(rules_of("[tcp]\nmax_half_open = 16\nsyn_proxy = 1\nsymmetric = true"))
        gateway.flood(1)
        assert Action.PROXY_SYNS in gateway.actions()

    def test_it_is_found_when_only_some_replies_go_around_and_it_can_end(self):
        gateway = Gateway()
        for second in range(80):
            self.connect_unseen(gateway, 20 * (second < 3))
            gateway.offer(gateway.strangers(5), finish=True)
            gateway.wait(1)
        assert gateway.log() == ["notice asymmetric_route", "notice symmetric_route"]


class TestWorkers:
    @staticmethod
    def pass_updates(source, destination):
        for update in source.engine.take_peer_updates():
            destination.engine.receive(update, destination.now)

    def test_they_share_each_cap(self):
        worker = Gateway(workers=4)
        assert worker.offer(worker.strangers(20)) == {ACCEPT: 4, RETRY: 16}
        assert worker.metric("inline_table_capacity_entries", "tcp_connections") == 1024

    def test_all_defend_when_one_is_flooded_and_all_stand_down(self):
        flooded, other = Gateway(workers=2), Gateway(workers=2)
        for second in range(50):
            flooded.flood(1, rate=100 * (second < 25))
            flooded.wait(0)
            other.wait(1)
            self.pass_updates(flooded, other)
            self.pass_updates(other, flooded)
            if second < 25:
                assert other.mode("syn_retry") == 2
        assert flooded.log() == other.log() == ATTACK + CALM

    @pytest.mark.parametrize("let_in", [0, 100, 120, 127])
    def test_one_that_is_alerted_by_another_stays_within_its_own_part(self, let_in):
        flooded, other = (Gateway(max_half_open=256, workers=2) for _ in range(2))
        assert other.offer(other.strangers(let_in))[ACCEPT] == let_in
        flooded.offer(flooded.strangers(200))
        self.pass_updates(flooded, other)
        assert other.offer(other.strangers(100))[ACCEPT] == min(16, 128 - let_in)

    def test_none_drops_strays_when_one_knows_that_replies_go_around(self):
        informed, other = Gateway(workers=2), Gateway(workers=2)
        TestRepliesAroundTheGateway.connect_unseen(informed, 5)
        informed.wait(2)
        self.pass_updates(informed, other)
        other.flood(5)
        assert (other.log(), other.actions()) == (ATTACK, set())


class TestAccounts:
    def test_a_dropped_syn_is_explained_and_remembered(self):
        gateway, syn = Gateway(), Call().syn()
        gateway.flood(3)
        _, steps = gateway.explain(gateway.now, syn)
        assert steps == [
            f"TCP from {CLIENT} to the service {SERVER}:80",
            "the service is under attack, with 16 handshakes half-open; max_half_open is 16",
            "strangers must prove themselves, and this SYN is new: it must come again",
        ]
        gateway.wait(1)
        _, steps = gateway.explain(gateway.now, syn)
        assert steps[2:] == [
            "this SYN was dropped 1.0 s ago; this is try 2",
            "0 such repeats are half-open, of 4 allowed: it is admitted",
            "by the normal table, the entry goes from none to syn_recv",
        ]
        (episode,) = gateway.engine.journal.history.about(address_of(CLIENT))
        assert episode[:4] == (f"{CLIENT}/32", "tcp_syn_retry", "tcp.syn_retry", f"{SERVER}:80")

    def test_a_meter_sees_half_open_levels_and_rates_with_no_limit_set(self):
        peaks = {}

        class Peaks(Meter):
            def measure(self, reason, account, client, subject, rate, limit, now):
                peaks[reason.rule] = max(rate, peaks.get(reason.rule, 0))

        gateway = Gateway()
        gateway.engine.journal.meter = Peaks()
        gateway.offer(gateway.strangers(9), finish=True)
        gateway.offer(gateway.strangers(5))
        assert peaks == {"tcp.max_half_open": 5, "tcp.connections_per_second": 9}
