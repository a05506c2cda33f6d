"""What the detector asks of the kernel: dropping strays, and SYNPROXY."""

import pytest

from inline.engine.leases import Action, Count, Lease
from tests.engine.tcp.talk import ATTACK, CALM, RETRY, Call, Gateway
from tests.packets import SERVER
from tests.script import ACCEPT, drop, service

STRAY = drop("tcp_stray")
DROP_STRAYS = Lease(Action.DROP_STRAYS, service(SERVER), 6)


def proxy_answer(call):
    """SYNPROXY's SYN-ACK, which has a window of zero."""
    packet = call.syn_ack()
    return packet[:34] + bytes(2) + packet[36:]


class TestStrays:
    @pytest.mark.parametrize("flags", ["A", "R", "SA", "FA"])
    def test_they_are_dropped_only_while_an_attack_lasts(self, flags):
        gateway = Gateway(live=False)
        before, during, after = (call.blind(flags) for call in gateway.strangers(3))
        gateway.passes(before)
        gateway.flood(3)
        assert gateway.send(during) == STRAY
        gateway.wait(30)
        gateway.passes(after)

    def test_those_that_the_kernel_drops_under_a_syn_flood_are_named_and_counted(self):
        gateway = Gateway(strays_per_second=50)
        gateway.flood(3)
        gateway.engine.charge(Count(DROP_STRAYS, 900, 36_000), gateway.now)
        gateway.wait(0.1)
        reports = gateway.engine.journal.take_attack_reports(gateway.now, at_once=True)
        assert [each.reasons for each in reports if each.kind == "stray_flood"] == [{"tcp_stray": 900}]

    def test_working_connections_are_spared(self):
        gateway = Gateway(live=False, max_table_size=16)
        tracked, adopted, idle = gateway.strangers(3)
        gateway.connect(tracked)
        gateway.passes(adopted.ack())
        gateway.flood(3)
        for call in (tracked, adopted, idle):
            gateway.passes(call.to_server("PA", payload=b"more"), call.to_server("A", 4))
        assert gateway.send(tracked.blind("R")) == STRAY
        gateway.passes(tracked.to_server("R", 4))

    def test_a_known_client_whose_connection_conntrack_has_lost_is_spared(self):
        gateway = Gateway(live=False)
        gateway.connect(Call())
        gateway.flood(3)
        gateway.passes(*(Call(port=port).ack() for port in range(2000, 2100)))
        assert gateway.send(Call("203.0.113.1").ack()) == STRAY

    def test_only_a_trickle_of_strays_with_data_passes(self):
        gateway = Gateway(live=False, strays_per_second=20)
        gateway.flood(3)
        verdicts = [gateway.send(call.blind("PA")) for call in gateway.strangers(100)]
        assert verdicts == [ACCEPT] * 20 + [STRAY] * 80

    @pytest.mark.parametrize("flags", ["A", "PA", "FA"])
    def test_any_connection_that_conntrack_has_lost_gets_in_by_repeating_itself(self, flags):
        gateway = Gateway(live=False, strays_per_second=1)
        gateway.flood(3)
        gateway.passes(Call().blind("PA"))
        lost = [call.to_server(flags) for call in gateway.strangers(100)]
        assert {gateway.send(packet) for packet in lost} == {STRAY}
        gateway.wait(0.2)
        gateway.passes(*lost)

    def test_one_that_the_server_has_reset_gets_no_second_chance(self):
        gateway, forged = Gateway(live=False), Call()
        gateway.flood(3)
        assert [gateway.send(forged.ack()) for _ in range(2)] == [STRAY, ACCEPT]
        gateway.passes(forged.to_client("R"))
        for _ in range(15):
            assert gateway.send(forged.ack()) == STRAY
            gateway.flood(1)

    @staticmethod
    def strays(gateway, sign, seconds, rate):
        for _ in range(seconds * 10):
            gateway.passes(*map(sign, gateway.strangers(rate // 10)))
            gateway.wait(0.1)

    @pytest.mark.parametrize(
        "sign",
        [lambda call: call.blind("R"), lambda call: call.blind("SA"), lambda call: call.to_client("R")],
    )
    def test_a_flood_of_them_is_an_attack_of_its_own(self, sign):
        gateway = Gateway(strays_per_second=50)
        gateway.connect(Call())
        self.strays(gateway, sign, 3, 40)
        assert gateway.log() == []
        self.strays(gateway, sign, 2, 70)
        assert gateway.engine.leases.take_unsent() == [Lease(Action.DROP_STRAYS, service(SERVER), 6)]
        gateway.wait(12)
        assert gateway.log() == ["attack_started stray_flood", "attack_ended stray_flood"]

    @pytest.mark.parametrize(("burst", "actions"), [(500, set()), (510, {Action.DROP_STRAYS})])
    def test_one_burst_is_no_flood_unless_it_is_huge(self, burst, actions):
        gateway = Gateway(strays_per_second=50)
        gateway.connect(Call())
        gateway.passes(*(call.to_server("R") for call in gateway.strangers(burst)))
        gateway.wait(0.1)
        assert (gateway.actions(), len(gateway.log())) == (actions, len(actions))

    @pytest.mark.parametrize("flags", ["S", "R"])
    @pytest.mark.parametrize("symmetric", ["false", "true"])
    def test_none_is_dropped_until_replies_are_known_to_cross_the_gateway(self, flags, symmetric):
        gateway = Gateway(strays_per_second=50, symmetric=symmetric)
        for call in gateway.strangers(300):
            gateway.send(call.blind(flags))
            gateway.wait(0.01)
        assert "attack_started" in gateway.log()[-1]
        assert (Action.DROP_STRAYS in gateway.actions()) == (symmetric == "true")

    def test_connections_from_before_a_restart_are_not_a_flood(self):
        gateway = Gateway(strays_per_second=50)
        for call in gateway.strangers(200):
            gateway.passes(call.ack(), call.to_server("FA"), call.to_client("FA"))
        assert gateway.log() == []

    def test_dropping_them_can_be_switched_off(self):
        gateway = Gateway(live=False, drop_strays="false")
        gateway.flood(3)
        gateway.passes(Call().ack())
        assert gateway.actions() == set()


class TestSynProxy:
    def test_it_is_renewed_while_its_answers_go_unfinished_and_then_let_lapse(self):
        gateway = Gateway(syn_proxy=1, syn_retry=0, drop_strays="false")
        assert gateway.offer(gateway.strangers(20)) == {ACCEPT: 16, RETRY: 4}
        for _ in range(8):
            assert gateway.actions() == {Action.PROXY_SYNS, Action.CHECK_COOKIES}
            gateway.passes(*map(proxy_answer, gateway.strangers(10)))
            gateway.wait(4)
        assert gateway.mode("syn_proxy") == 2
        gateway.wait(20)
        gateway.actions()
        gateway.wait(10)
        assert (gateway.actions(), gateway.mode("syn_proxy")) == (set(), 1)
        assert gateway.log() == [line.replace("syn_retry", "syn_proxy") for line in ATTACK + CALM]

    def test_real_clients_do_not_keep_it_on_and_become_known(self):
        gateway = Gateway(syn_proxy=1)
        gateway.flood(1)
        for _ in range(25):
            calls = gateway.strangers(32)
            gateway.passes(*map(proxy_answer, calls[:2]))
            gateway.passes(*(packet for call in calls for packet in (call.syn_ack(), call.ack())))
            gateway.wait(1)
        gateway.wait(5)
        assert gateway.log() == [line.replace("syn_retry", "syn_proxy") for line in ATTACK + CALM]
        assert gateway.metric("inline_table_entries", "tcp_known_good") == 800

    def test_a_crowd_whose_repeats_go_to_the_proxy_is_no_attack(self):
        gateway = Gateway(syn_proxy=1)
        gateway.offer(crowd := gateway.strangers(16 + 320))
        gateway.passes(*(call.ack() for call in crowd[:16]))
        gateway.wait(1)
        gateway.passes(*map(proxy_answer, crowd[16::16]))
        gateway.passes(*(packet for call in crowd[16:] for packet in (call.syn_ack(), call.ack())))
        gateway.wait(11)
        assert gateway.log() == ["defence_on syn_proxy", "defence_off syn_proxy"]

    def test_it_never_stands_in_for_a_server_that_has_not_answered(self):
        gateway = Gateway(syn_proxy=1, drop_strays="false")
        for call in gateway.strangers(100):
            gateway.send(call.syn())
        gateway.wait(3)
        assert (gateway.log(), gateway.actions()) == (ATTACK, set())

    def test_replay_shows_which_syns_it_would_answer(self):
        gateway, call = Gateway(syn_proxy=1, live=False), Call()
        assert gateway.flood(3) == {ACCEPT: 16, drop("tcp_syn_proxy"): 284}
        assert gateway.send(call.syn()) == drop("tcp_syn_proxy")
        gateway.passes(call.syn_ack(), call.ack(), call.to_server("PA", payload=b"GET"))
