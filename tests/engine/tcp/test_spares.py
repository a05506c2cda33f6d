"""Repeats beyond the quotas, for a server that answers them."""

from collections import deque

import pytest
from scapy.layers.inet import IP, TCP

from tests.engine.tcp.talk import ABANDONED, ATTACK, Gateway
from tests.script import ACCEPT

SPARES = {"spare_syns_per_second": 10_000, "max_table_size": 65536}


class Server:
    """It repeats an unacknowledged SYN-ACK after a second. When its backlog is full it needs cookies."""

    def __init__(self, gateway, backlog, has_cookies):
        self.gateway, self.backlog, self.has_cookies = gateway, backlog, has_cookies
        self.held, self.given, self.full_for = set(), 0, 0
        self._due = deque([] for _ in range(10))

    def answers(self, call):
        if self.gateway.send(call.syn()) != ACCEPT:
            return False
        self.given += 1
        if call not in self.held and len(self.held) < self.backlog:
            self.held.add(call)
            self._due[-1].append(call)
        return (call in self.held or self.has_cookies) and self._sends_syn_ack(call)

    def serves(self, call):
        is_served = self.answers(call) and self.gateway.send(call.ack()) == ACCEPT
        self.held -= {call} if is_served else set()
        return is_served

    def wait_a_tenth(self):
        self.gateway.wait(0.1)
        for call in self.held.intersection(self._due.popleft()):
            self._sends_syn_ack(call)
        self._due.append([])
        self.full_for += 0.1 * (len(self.held) >= self.backlog)

    def _sends_syn_ack(self, call):
        is_reset = self.gateway.send(call.syn_ack()) == ABANDONED
        if is_reset:
            self.held.discard(call)
        return not is_reset


def flood_and_clients(server, seconds, times):
    """300 new forged SYNs and 10 clients a second. Returns the tries that each client needed, in order."""
    forged, clients, tries = [], [], {}
    for _ in range(10 * seconds):
        forged.append(server.gateway.strangers(30))
        clients += server.gateway.strangers(1)
        for call in (each for batch in forged[::-10][:times] for each in batch):
            server.answers(call)
        for number, call in enumerate(clients[::-10], 1):
            if call not in tries and server.serves(call):
                tries[call] = number
        server.wait_a_tenth()
    return [tries.get(call) for call in clients[:-10]]


@pytest.mark.parametrize("times", [4, 6])
def test_with_cookies_clients_that_can_only_repeat_soon_get_in_at_their_second_try(times):
    gateway = Gateway(max_half_open=64, **SPARES)
    tries = flood_and_clients(Server(gateway, 128, has_cookies=True), 9, times)
    assert max(tries) <= 6 and max(tries[50:]) == 2
    assert gateway.log() == ATTACK


@pytest.mark.parametrize(("times", "longest"), [(3, 0), (6, 0.5)])
def test_without_cookies_the_backlog_is_full_for_a_moment_at_most_and_gets_little_more(times, longest):
    server = Server(Gateway(max_half_open=64, **SPARES), 128, has_cookies=False)
    flood_and_clients(server, 7, times)
    assert server.full_for <= longest and len(server.held) < 64 + 32 + 8
    given = server.given
    flood_and_clients(server, 2, times)
    assert server.full_for <= longest and server.given - given < 50


def with_full_quotas(**keys):
    """A gateway, and forged SYNs that are due to come for the fourth time."""
    gateway = Gateway(**SPARES, **keys)
    gateway.offer(gateway.strangers(16))
    flood = gateway.strangers(40)
    for skipped in (0, 0, 4):
        gateway.offer(flood[skipped:])
        gateway.wait(1)
    gateway.offer(flood[6:8])
    return gateway, flood[8:]


def test_replies_that_wait_in_a_long_queue_are_not_taken_for_silence():
    gateway, flood = with_full_quotas()
    spares = [call for call in flood if gateway.send(call.syn()) == ACCEPT]
    gateway.wait(1)
    gateway.passes(*(call.syn_ack() for call in spares))
    gateway.wait(0.9)
    assert (len(spares), gateway.offer(flood[2:])[ACCEPT]) == (2, 2)


@pytest.mark.parametrize("keys", [{}, {"report_only": "true"}, {"live": False}])
def test_the_reset_has_the_clients_number_and_is_not_for_a_server_that_gets_every_syn_anyway(keys):
    gateway, (spare, *_) = with_full_quotas(**keys)
    gateway.passes(spare.syn(), spare.syn_ack())
    assert gateway.send(spare.syn_ack()) == (ACCEPT if keys else ABANDONED)
    if not keys:
        reset = IP(gateway.engine.reply())
        assert ((reset.src, reset.sport), (reset.dst, reset.dport)) == (spare.client, spare.server)
        assert (reset[TCP].flags, reset.seq) == ("R", spare.first + 1)


@pytest.mark.parametrize(("flood", "third"), [(0, ACCEPT), (100, ABANDONED)], ids=["calm", "attacked"])
def test_a_syn_that_began_an_attack_is_reset_at_its_third_answer(flood, third):
    gateway = Gateway()
    (first,) = gateway.strangers(1)
    gateway.passes(first.syn(), first.syn_ack())
    verdicts = []
    for _ in range(3):
        gateway.offer(gateway.strangers(flood))
        gateway.wait(1)
        verdicts.append(gateway.send(first.syn_ack()))
    assert verdicts == [ACCEPT, ACCEPT, third]
