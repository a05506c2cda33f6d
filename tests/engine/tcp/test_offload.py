"""When the kernel is asked to drop a service's SYNs, and for how long."""

from ipaddress import ip_network
from itertools import cycle

import pytest

from inline.engine.leases import Action, Count, Lease
from inline.engine.tcp import offload
from tests.engine.tcp.talk import ATTACK, Call, Gateway
from tests.packets import SERVER
from tests.script import service


def asked(gateway):
    updates = gateway.engine.leases.take_unsent()
    return [(each.action, each.seconds) for each in updates if each.action in offload.ACTIONS]


def kernel_drops(gateway, action, per_second, seconds, judged=100):
    for _ in range(2 * seconds):
        gateway.flood(0.5, judged)
        gateway.engine.charge(
            Count(Lease(action, service(SERVER), 3), per_second // 2, 30 * per_second), gateway.now
        )


def handed_over():
    gateway = Gateway()
    gateway.flood(1, rate=1500)
    assert asked(gateway) == [(Action.REFUSE_SYNS, 3)]
    return gateway


@pytest.mark.parametrize(
    ("more", "options", "rate"),
    [("", {}, 900), ("report_only = true", {}, 1500), ("", {"live": False}, 1500)],
    ids=["light", "report-only", "replay"],
)
def test_the_worker_keeps_the_flood(more, options, rate):
    gateway = Gateway(more, **options)
    gateway.flood(1, rate)
    assert asked(gateway) == []


def test_the_kernel_challenges_only_for_a_service_that_would_have_answered():
    served, closed = Gateway(syn_challenge=1), Gateway(syn_challenge=1)
    served.flood(1, rate=1500)
    for call in closed.strangers(7500):
        closed.send(call.syn())
        closed.wait(1 / 1500)
    assert (asked(served)[0], asked(closed)[0]) == ((Action.CHALLENGE_SYNS, 3), (Action.REFUSE_SYNS, 3))


def test_the_kernels_drops_keep_the_lease_and_the_attack_alive_and_are_counted():
    gateway = handed_over()
    kernel_drops(gateway, Action.REFUSE_SYNS, 20_000, seconds=30, judged=0)
    assert set(asked(gateway)) == {(Action.REFUSE_SYNS, 3)}
    assert gateway.log() == ATTACK
    reports = gateway.engine.journal.take_attack_reports(gateway.now, at_once=True)
    assert sum(each.reasons["tcp_syn_retry"] for each in reports) == pytest.approx(601_500, abs=50)


def test_the_lease_ends_with_the_flood_and_the_next_pulse_gets_another():
    gateway = handed_over()
    kernel_drops(gateway, Action.REFUSE_SYNS, 20_000, seconds=2)
    kernel_drops(gateway, Action.REFUSE_SYNS, 100, seconds=2)
    assert asked(gateway)[-1] == (Action.REFUSE_SYNS, 0)
    gateway.flood(0.5, rate=1500)
    assert asked(gateway) == [(Action.REFUSE_SYNS, 3)]


def test_a_lease_that_does_not_thin_the_flood_ends_and_is_not_asked_for_again_at_once():
    gateway = handed_over()
    kernel_drops(gateway, Action.REFUSE_SYNS, 1500, seconds=3, judged=1500)
    assert asked(gateway) == [(Action.REFUSE_SYNS, 0)]


def test_a_worker_that_is_behind_asks_without_waiting_for_proof_of_a_flood():
    gateway = Gateway()
    gateway.engine.context.is_behind = True
    gateway.flood(0.3, rate=1000)
    assert asked(gateway) == [(Action.REFUSE_SYNS, 3)]
    gateway.connect(Call(server_port=443))


@pytest.mark.parametrize("is_attached", [True, False])
def test_the_chains_are_asked_too_only_if_the_first_lease_drops_nothing(is_attached):
    gateway = Gateway()
    gateway.engine.context.is_behind = True
    gateway.flood(0.2, rate=1000)
    kernel_drops(gateway, Action.REFUSE_SYNS, 20_000, 2, judged=500) if is_attached else gateway.flood(2, 500)
    assert {action for action, _ in asked(gateway)} == {
        Action.REFUSE_SYNS,
        *[Action.DROP_FIRST_SYNS] * (not is_attached),
    }


def test_the_chains_are_not_asked_about_a_flood_that_repeats_itself():
    gateway = Gateway()
    batches = [gateway.strangers(100) for _ in range(30)]
    for tenth, calls in enumerate(batches):
        gateway.engine.context.is_behind = tenth > 15
        gateway.offer(calls + batches[tenth - 10] * (tenth >= 10))
        gateway.wait(0.1)
    assert {action for action, _ in asked(gateway)} == {Action.REFUSE_SYNS}


def called_at(gateway, servers, seconds=1.5, answers=True):
    """A flood of 1,500 SYNs a second that goes round these servers. Returns the last lease for it."""
    for call, server in zip(gateway.strangers(int(1500 * seconds)), cycle(servers)):
        call.server = server
        gateway.offer([call]) if answers else gateway.send(call.syn())
        gateway.wait(1 / 1500)
    leases = [each for each in gateway.engine.leases.take_unsent() if each.action in offload.ACTIONS]
    return leases[-1] if leases else None


def neighbours(count, port=80):
    return [(str(ip_network(SERVER).supernet(new_prefix=24)[100 + each]), port) for each in range(count)]


def test_a_flood_at_random_ports_is_handed_over_whole_but_for_the_hosts_services():
    gateway = Gateway(ports='"all"')
    gateway.connect(Call(server_port=443))
    lease = called_at(gateway, [(SERVER, port) for port in range(2000, 6000)], answers=False)
    assert (lease.action, lease.match.to, lease.match.ports) == (Action.REFUSE_SYNS, ip_network(SERVER), ())
    assert (lease.services, lease.spared.ports) == ((), ((SERVER, 443),))


def test_a_carpets_lease_lists_the_services_that_it_hits_and_its_drops_keep_it_alive():
    gateway, hit = Gateway(syn_challenge=1, max_half_open=64), neighbours(100)
    gateway.connect(Call(server_port=443))
    assert called_at(gateway, hit) is None  # a worker that keeps up delays nobody at the other hosts
    gateway.engine.context.is_behind = True
    lease = called_at(gateway, hit)
    assert lease.action is Action.CHALLENGE_SYNS and lease.match.to.prefixlen == 24
    assert len(lease.services) > 30 and set(lease.services) <= set(hit)
    assert (SERVER, 443) in lease.spared.ports
    for _ in range(40):
        gateway.wait(0.5)
        gateway.engine.charge(Count(lease, 10_000, 600_000), gateway.now)
    assert (
        set(asked(gateway)) == {(Action.CHALLENGE_SYNS, 3)} and "attack_ended syn_flood" not in gateway.log()
    )


def test_a_host_with_rules_of_its_own_takes_no_lease_on_its_neighbours():
    hit = neighbours(40)
    host = f'[[host]]\nname = "own"\naddresses = {[each for each, _ in hit]}\ntcp.max_half_open = 32'
    gateway = Gateway(host)
    gateway.engine.context.is_behind = True
    assert called_at(gateway, hit) is None and "attack_started syn_flood" in gateway.log()
