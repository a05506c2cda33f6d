"""Random names are stopped with no key set, when a server falls behind under them and only then."""

from collections import Counter
from random import Random

import pytest

from inline.engine.events import PROVEN_CLIENT, PeerUpdate
from inline.engine.leases import Action
from inline.lab.stamp import udp
from inline.wire.address import address_of
from tests.packets import SERVER, SOA, message, reply
from tests.script import ACCEPT, Script, drop, from_prefix, ms, reported, sec, slip

RULES = "[dns]\nresponses_per_second = 20\nslip_by = 'client'\n"
CAPACITY = 400
STRANGERS = [f"198.18.{network}.1" for network in range(250)]
HONEST = "203.0.113.9"
QUERY = message("######.example.test").to_wire()
ANSWER = reply("######.example.test").to_wire()
DENIAL = reply("######.example.test", rcode="NXDOMAIN", authority=[SOA]).to_wire()
KNOWN = b"known1"


class Gateway:
    """A server with a queue of a tenth of a second, and a kernel that queues queries only under a lease."""

    def __init__(self, rules=RULES, proven=()):
        self.script, self.random = Script(rules, live=True), Random(1)
        self.capacity, self.busy_until = CAPACITY, 0
        for client in proven:
            self.script.engine.receive(PeerUpdate(PROVEN_CLIENT, address_of(client)), 0)
        assert self.ask(0, HONEST, KNOWN) == "answered"

    def ask(self, now, client, label):
        """A label that begins with "k" exists."""
        script = self.script
        script.wait_until(now)
        if self.sees_queries(now):
            verdict = script.judge(now, udp((client, 4000), (SERVER, 53), QUERY.replace(b"######", label)))
            if not verdict.startswith(ACCEPT):
                return verdict
        if not self.capacity or self.busy_until > now + ms(100):
            return "lost"
        self.busy_until = max(self.busy_until, now) + sec(1) // self.capacity
        wire = ANSWER if label.startswith(b"k") else DENIAL
        script.judge(now, udp((SERVER, 53), (client, 4000), wire.replace(b"######", label)))
        return "answered"

    def sees_queries(self, now):
        return self.script.engine.leases.holds(Action.QUEUE_QUERIES, from_prefix("128.0.0.0/1"), now)

    def run(self, seconds, rate, senders=STRANGERS, first=b"r", honest=lambda: KNOWN, honest_rate=20):
        """Returns what became of the flood's queries, and of an honest client's."""
        flood, served = Counter(), Counter()
        for second in seconds:
            turns = [True] * honest_rate + [False] * rate
            self.random.shuffle(turns)
            for number, is_honest in enumerate(turns):
                now = sec(second + number / len(turns))
                if is_honest:
                    served[self.ask(now, HONEST, honest())] += 1
                else:
                    flood[self.ask(now, self.random.choice(senders), self.label(first))] += 1
        return flood, served

    def label(self, first):
        return first + b"%05x" % self.random.getrandbits(20)

    def attacks(self):
        return list(self.script.engine.journal.attacks)


def test_forged_names_stop_within_two_seconds_and_names_that_exist_resolve():
    gateway = Gateway()
    assert not gateway.sees_queries(0)
    gateway.run(range(2), 4 * CAPACITY)
    assert gateway.run(range(2, 4), 4 * CAPACITY) == ({slip("dns_nxdomain_surge"): 3200}, {"answered": 40})
    assert gateway.attacks() == [("nxdomain_surge", "example.test")]
    gateway.run(range(4, 20), 0)
    assert gateway.attacks() == []
    assert not gateway.sees_queries(sec(20))


@pytest.mark.parametrize("relays", [1, 50])
def test_relays_share_what_the_server_has_room_for_and_a_quiet_resolver_goes_first(relays):
    gateway = Gateway(proven=[HONEST, *STRANGERS])
    gateway.run(range(2), 4 * CAPACITY, STRANGERS[:relays])
    flood, served = gateway.run(
        range(2, 5), 4 * CAPACITY, STRANGERS[:relays], honest=lambda: gateway.label(b"k"), honest_rate=4
    )
    assert served == {"answered": 12}
    assert flood.keys() == {"answered", drop("dns_nxdomain_surge")}
    assert 0.7 * CAPACITY < flood["answered"] / 3 < CAPACITY


def test_the_budget_follows_the_server():
    gateway, relays = Gateway(proven=STRANGERS), STRANGERS[:10]
    gateway.run(range(3), 2 * CAPACITY, relays)
    gateway.capacity = CAPACITY // 3
    gateway.run(range(3, 5), 2 * CAPACITY, relays)
    cut, served = gateway.run(range(5, 6), 2 * CAPACITY, relays)
    assert served == {"answered": 20}
    gateway.capacity = CAPACITY
    gateway.run(range(6, 14), CAPACITY, relays)
    assert gateway.run(range(14, 15), CAPACITY, relays)[0]["answered"] > 1.1 * cut["answered"]


@pytest.mark.parametrize(
    ("capacities", "rate", "first"),
    [
        pytest.param([CAPACITY] * 3, CAPACITY - 50, b"r", id="missing names within capacity"),
        pytest.param([CAPACITY] * 3, 4 * CAPACITY, b"k", id="a crowd beyond capacity"),
        pytest.param([CAPACITY, 0, 0], CAPACITY - 50, b"r", id="a server that dies"),
        pytest.param([CAPACITY, 0, CAPACITY, CAPACITY], CAPACITY - 50, b"r", id="a server that pauses"),
    ],
)
def test_nothing_starts_for(capacities, rate, first):
    gateway = Gateway()
    for second, gateway.capacity in enumerate(capacities):
        assert gateway.run([second + 0.15], rate, first=first)[0].keys() <= {"answered", "lost"}
    assert ("nxdomain_surge", "example.test") not in gateway.attacks()


def test_queries_that_the_server_ignores_cannot_cost_a_busy_resolver_a_lookup():
    gateway, busy = Gateway(proven=STRANGERS[:1]), Counter()
    ignored = udp((HONEST, 0), (SERVER, 53), QUERY.replace(b"######", KNOWN))
    for now in range(0, sec(6), ms(5)):
        busy[gateway.ask(now, STRANGERS[0], gateway.label(b"r"))] += 1
        for _ in range(2 if gateway.sees_queries(now) else 0):
            gateway.script.judge(now, ignored)
    assert busy.keys() == {"answered", slip("dns_nxdomain_surge")}


def test_report_only_names_it_and_stops_nothing():
    gateway = Gateway("report_only = true\n" + RULES)
    assert gateway.run(range(3), 4 * CAPACITY)[0].keys() == {"answered", "lost"}
    assert gateway.attacks() == [("nxdomain_surge", "example.test")]
    query = udp((HONEST, 4000), (SERVER, 53), QUERY)
    assert gateway.script.judge(sec(3), query) == reported("dns_nxdomain_surge")


def test_the_next_worker_goes_on_with_it():
    first, second = Gateway(), Gateway()
    first.run(range(3), 4 * CAPACITY)
    for saved in first.script.engine.journal.take_saved():
        second.script.engine.guards["dns"].restore(saved, 0)
    assert second.run([0.1], 4 * CAPACITY) == ({slip("dns_nxdomain_surge"): 1600}, {"answered": 20})
