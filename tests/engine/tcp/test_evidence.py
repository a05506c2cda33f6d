"""What is an attack and what is not, what it is called, and what a new worker knows of it."""

from random import Random

import pytest

from tests.engine.tcp.talk import ATTACK, CHALLENGE, RETRY, Call, Gateway, both_modes
from tests.packets import CLIENT, SERVER
from tests.script import ACCEPT, drop

WIDE = "[gateway]\nservers = ['254.0.0.0/16', '198.51.100.0/24']"


def aimed(gateway, count, where):
    calls = gateway.strangers(count)
    for call in calls:
        call.server = where()
    return calls


def unanswered(gateway, calls):
    return [gateway.send(call.syn()) for call in calls].count(ACCEPT)


def attacks(gateway):
    return sorted(target for _, target in gateway.engine.journal.attacks)


class TestHonestClients:
    def test_after_a_pulse_strangers_soon_pass_again_though_none_comes_back(self):
        """As with Happy Eyeballs, a client whose SYN is dropped gives it up."""
        gateway, lost = Gateway(max_half_open=128), []
        gateway.offer(gateway.strangers(300))
        for _ in range(25):
            gateway.wait(0.2)
            lost.append(gateway.offer(gateway.strangers(6), finish=True)[RETRY])
        assert lost == [6] * 3 + [0] * 22
        gateway.wait(20)
        assert gateway.log() == ["defence_on syn_retry", "defence_off syn_retry"]

    @pytest.mark.parametrize(("rate", "log"), [(30, []), (300, ATTACK)])
    def test_health_checks_that_end_in_a_bare_reset_are_no_attack_at_a_checkers_pace(self, rate, log):
        gateway = Gateway()
        for port in range(2000, 2000 + 2 * rate):
            if ACCEPT in gateway.offer([call := Call(port=port)]):
                gateway.passes(call.to_server("R"))
            gateway.wait(1 / rate)
        assert gateway.log() == log

    @both_modes
    def test_a_protected_hosts_own_connections_are_no_services(self, live):
        gateway = Gateway(ports='"all"', live=live, strays_per_second=5)
        for port in range(30000, 30040):
            call = Call(port=443, server_port=port)
            gateway.passes(call.to_client("S", -1), call.to_server("SA", -1), call.to_server("R"))
        assert (gateway.log(), gateway.metric("inline_table_entries", "tcp_services")) == ([], 0)

    @pytest.mark.parametrize("port", ["closed", "open"])
    def test_a_flood_at_other_hosts_delays_nobody(self, port):
        gateway, random = Gateway(ports='"all"', max_half_open=64), Random(1)
        for _ in range(20):
            hosts = (f"198.51.100.{random.randrange(100, 130)}" for _ in range(100))
            calls = aimed(
                gateway,
                100,
                lambda hosts=hosts: (next(hosts), 80 if port == "open" else random.randrange(1, 65536)),
            )
            gateway.offer(calls) if port == "open" else unanswered(gateway, calls)
            gateway.wait(0.1)
        assert attacks(gateway) == ["198.51.100.0/24"]
        assert gateway.offer(gateway.strangers(80), finish=True) == {ACCEPT: 80}
        assert gateway.offer(gateway.strangers(8)) == {ACCEPT: 8}

    def test_a_port_that_nobody_has_called_is_reached_through_a_repeating_flood_at_its_host(self):
        gateway, random, passed = Gateway(ports='"all"', max_table_size=65536), Random(1), []
        calls = aimed(gateway, 700, lambda: (SERVER, random.randrange(1000, 65536)))
        for _ in range(4):
            passed.append(unanswered(gateway, calls[500 * bool(passed) :]))
            gateway.wait(1)
        assert passed[1] > 190 and passed[3] < 20  # each port is tried once
        first = gateway.strangers(3)
        assert unanswered(gateway, first) == 0
        gateway.wait(1)
        assert unanswered(gateway, first) == 3
        gateway.passes(*(call.syn_ack() for call in first))
        assert gateway.offer(gateway.strangers(20), finish=True) == {ACCEPT: 20}


class TestOneAttackEach:
    def test_a_carpet_over_addresses_that_share_a_server(self):
        gateway, random, passed = Gateway(max_half_open=64), Random(1), 0
        for _ in range(20):
            calls = aimed(gateway, 150, lambda: (f"198.51.100.{random.randrange(2, 32)}", 80))
            passed += gateway.offer(calls)[ACCEPT]
            gateway.wait(0.1)
        assert (attacks(gateway), passed) == (
            ["198.51.100.0/24"],
            64 + 1 + 3,
        )  # a probe, and three idle hosts

    @pytest.mark.parametrize("are_refused", [False, True], ids=["silent", "closed"])
    def test_random_ports_of_one_host_which_leave_its_open_port_alone(self, are_refused):
        gateway, random, passed = Gateway(ports='"all"'), Random(1), 0
        gateway.connect(Call())
        for _ in range(10):
            for call in aimed(gateway, 200, lambda: (SERVER, random.randrange(1000, 65536))):
                if gateway.send(call.syn()) == ACCEPT:
                    passed += 1
                    gateway.passes(*[call.to_client("RA")] * are_refused)
            gateway.wait(0.1)
        assert (attacks(gateway), passed) == ([SERVER], 500)
        assert gateway.offer(gateway.strangers(20), finish=True) == {ACCEPT: 20}

    @pytest.mark.parametrize("is_answered", [True, False])
    def test_decoys_do_not_hide_a_flood_at_one_service(self, is_answered):
        gateway, random = Gateway(WIDE), Random(1)
        for step in range(15):
            unanswered(
                gateway,
                aimed(gateway, 200, lambda: (f"254.0.{random.randrange(256)}.{random.randrange(256)}", 80)),
            )
            calls = aimed(gateway, 30 * (step > 3 or is_answered), lambda: ("254.0.7.7", 80))
            gateway.offer(calls) if is_answered else unanswered(gateway, calls)
            gateway.wait(0.1)
        assert attacks(gateway) == ["254.0.0.0/16", "254.0.7.7:80"]

    def test_floods_at_two_neighbours_are_two(self):
        gateway, random = Gateway(), Random(1)
        for _ in range(10):
            gateway.offer(aimed(gateway, 20, lambda: (random.choice(["198.51.100.1", "198.51.100.2"]), 80)))
            gateway.wait(0.1)
        assert attacks(gateway) == ["198.51.100.1:80", "198.51.100.2:80"]
        assert gateway.offer(gateway.strangers(5), finish=True) == {ACCEPT: 5}

    def test_resets_mixed_into_a_syn_flood_are_part_of_it(self):
        gateway = Gateway(strays_per_second=10)
        gateway.offer(gateway.strangers(100))
        gateway.passes(*(call.blind("R") for call in gateway.strangers(12)))
        gateway.wait(1)
        assert gateway.log() == ATTACK

    def test_a_few_syns_in_a_loop(self):
        gateway = Gateway()
        loop, passed = gateway.strangers(12), []
        for _ in range(60):
            passed.append(gateway.offer(loop)[ACCEPT])
            gateway.wait(0.02)
        assert gateway.log() == ATTACK
        assert sum(passed[20:]) < 12 * 40 / 5

    def test_one_host_that_resets_its_handshakes_is_named(self):
        gateway = Gateway(live=False, strays_per_second=50)
        for call in (Call(port=port) for port in range(2000, 2500)):
            for packet in (call.syn(), call.syn_ack(), call.to_server("R")):
                gateway.send(packet)
            gateway.wait(0.002)
        [attack] = gateway.engine.journal.attacks.values()
        assert attack.kind == "syn_flood" and attack.detail.endswith(f"nearly all from {CLIENT}")

    @pytest.mark.parametrize(("finish", "log"), [(False, ["attack_started allowed_syn_flood"]), (True, [])])
    def test_a_flood_from_an_allowed_address_passes_but_is_named(self, finish, log):
        gateway = Gateway(f"[decisions]\nallow = ['{CLIENT}']", live=False)
        for port in range(2000, 2600):
            assert gateway.offer([Call(port=port)], finish=finish) == {ACCEPT: 1}
            gateway.wait(0.001)
        assert gateway.log() == log


class TestOpenConnections:
    @pytest.mark.parametrize(
        "close", [lambda call: call.to_client("FA", 10**9, 10**9), lambda call: call.to_server("R", 10**9)]
    )
    def test_a_64_holds_no_more_than_the_cap_until_one_closes(self, close):
        gateway, calls = Gateway(max_open_per_client=3), [Call(f"2001:db8:7::{n}") for n in range(1, 6)]
        assert gateway.offer(calls, finish=True) == {ACCEPT: 3, drop("tcp_max_open"): 2}
        gateway.connect(Call("2001:db8:8::1"))
        [episode] = gateway.engine.journal.history.heaviest(0)
        assert (episode.network, episode.peak_rate, episode.limit) == ("2001:db8:7::/64", 3, 3)
        gateway.passes(close(calls[0]))
        assert gateway.offer(calls[3:], finish=True) == {ACCEPT: 1, drop("tcp_max_open"): 1}

    def test_a_burst_does_not_overshoot_and_a_forger_cannot_use_up_the_cap(self):
        gateway = Gateway(max_open_per_client=3)
        assert gateway.offer([Call(port=port) for port in range(2000, 2010)]) == {ACCEPT: 3, RETRY: 7}
        gateway.befriend(Call())


class TestANewWorker:
    def test_it_starts_with_the_attack_and_the_known_sources(self):
        old, new = Gateway(syn_challenge=1), Gateway(syn_challenge=1)
        old.connect(Call())
        old.flood(2)
        for saved in old.engine.journal.take_saved():
            new.engine.guards["tcp"].restore(saved, 0)
        assert new.log() == ATTACK
        new.connect(Call(port=40001))
        assert new.offer(new.strangers(20)) == {CHALLENGE: 18, ACCEPT: 2}  # two probes

    def test_it_does_not_take_up_an_attack_that_has_ended(self):
        old, new = Gateway(), Gateway()
        old.flood(2)
        old.wait(20)
        assert "attack_ended syn_flood" in old.log()
        latest = {(each.topic, each.key): each for each in old.engine.journal.take_saved()}
        for saved in (each for each in latest.values() if each.seconds):
            new.engine.guards["tcp"].restore(saved, 0)
        assert new.log() == []
