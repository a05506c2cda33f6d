"""The daemon's leases, fed as a worker feeds them."""

import asyncio
import json
import time
from ipaddress import ip_network
from types import SimpleNamespace
from unittest.mock import ANY

import pytest

from inline.daemon.enforce import Enforcement
from inline.daemon.faults import Faults
from inline.daemon.worker_messages import Beat
from inline.engine.floods.filter import Filter, Match, Shares
from inline.engine.leases import Action, Answer, Count, Lease, filter_lease
from inline.errors import InlineError
from inline.kernel.enforcer import Dropped
from inline.replay.kernel.leases import SimulatedLeases
from inline.rules import Rules
from inline.rules.filters import MAX_FILTERS
from inline.wire.address import address_of
from tests.packets import SERVER
from tests.script import rules_of, service

NTP = Filter(
    Match(ip_network("198.51.100.50"), None, 17, (), ((123, 123),)), 0, "automatic", "NTP reflection"
)
STRAYS = Lease(Action.DROP_STRAYS, service(SERVER), 6)


class Worker:
    def __init__(self):
        self.counts = asyncio.Queue()

    def charge(self, counts):
        self.counts.put_nowait(counts)


def service_with(*leases, toml="[floods]", kernel=None, faults=None, worker=None):
    service = Enforcement(rules_of(toml), faults or Faults(print), [], [kernel or SimulatedLeases(Rules())])
    service.receive(worker or Worker(), leases)
    return service


def sent_by_a_worker(lease):
    beat = Beat(*[0] + [[]] * (len(Beat._fields) - 1))._replace(leases=[lease])
    return Beat.parse(json.dumps(beat, default=str).encode()).leases


@pytest.mark.parametrize(
    "lease",
    [
        filter_lease(NTP._replace(limit=5, retry_limit=7), 6, ip_network("203.0.113.1")),
        filter_lease(
            NTP._replace(shares=Shares(3, (("192.0.2.7/32", 9),), ("2001:db8::/56",), True, False)), 6
        ),
        Lease(Action.ANSWER_QUERIES, service(SERVER, 53, 17), 2, answer=Answer("00", "01", 2, True)),
    ],
)
def test_a_lease_crosses_from_the_worker_whole(lease):
    assert sent_by_a_worker(lease) == [lease]


def test_a_worker_cannot_write_its_own_words_into_a_rule():
    with pytest.raises(ValueError, match="ACCEPT"):
        sent_by_a_worker(STRAYS._replace(match=NTP.match._replace(ports=((1, "2 -j ACCEPT"),))))


def test_an_automatic_filter_lapses_unless_it_is_renewed(monkeypatch):
    service = service_with(filter_lease(NTP, 600))
    assert [each["reason"] for each in service.filters()] == ["NTP reflection"]
    later = time.monotonic() + 601
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert service.filters() == []


def test_withdrawing_a_filter_spares_its_successor_with_another_limit():
    successor = NTP._replace(limit=9)
    service = service_with(filter_lease(NTP, 600), filter_lease(successor, 600), filter_lease(NTP, 0))
    assert [each["limit"] for each in service.filters()] == [9]
    service.receive(Worker(), [filter_lease(successor, 0)])
    assert service.filters() == []


@pytest.mark.parametrize("toml", ["", "floods.report_only = true", "report_only = true\n[floods]"])
def test_no_automatic_filter_is_kept_unless_floods_are_enforced(toml):
    assert service_with(filter_lease(NTP, 600), toml=toml).filters() == []


def test_their_number_is_capped():
    filters = (NTP._replace(match=NTP.match._replace(ports=((port, port),))) for port in range(999))
    assert len(service_with(*(filter_lease(each, 600) for each in filters)).filters()) == MAX_FILTERS


def test_what_a_filter_had_dropped_under_an_earlier_daemon_is_not_counted_again():
    kernel = SimpleNamespace(
        fit=lambda rules: None,
        takes=lambda lease: True,
        sync=lambda held, now: [Dropped(each.id, 7, 700) for each in held],
    )

    async def run():
        service = service_with(filter_lease(NTP, 600), kernel=kernel)
        service.on_drops = lambda _, *count: counts.append(count)
        await service.count()
        await service.count()

    counts = []
    asyncio.run(run())
    assert counts == [("drop", "flood_filter", 7)]


def test_one_counter_serves_the_metrics_and_the_worker_that_asked_even_as_the_lease_ends():
    async def run():
        kernel, worker = SimulatedLeases(Rules()), Worker()
        service = service_with(STRAYS, toml="[tcp]", kernel=kernel, worker=worker)
        await service.count()
        for _ in range(3):
            kernel.for_service(Action.DROP_STRAYS, address_of(SERVER), 80, 0).count(40)
        service.receive(worker, [STRAYS._replace(seconds=0)])
        tasks = service.start_tasks()
        assert await asyncio.wait_for(worker.counts.get(), 30) == [Count(STRAYS, 3, 120, ANY)]
        assert service.verdicts["drop", "tcp_stray"] == 3
        assert kernel.for_service(Action.DROP_STRAYS, address_of(SERVER), 80, 0) is None
        for task in tasks:
            task.cancel()

    asyncio.run(run())


def test_an_enforcer_that_refuses_is_a_fault_until_it_takes_the_leases():
    class Refusing:
        fault = "no room"

        def takes(self, lease):
            return True

        def sync(self, held, now):
            if self.fault:
                raise InlineError(self.fault)
            return []

    async def run():
        kernel, faults = Refusing(), Faults(print)
        service = service_with(filter_lease(NTP, 60), kernel=kernel, faults=faults)
        with pytest.raises(InlineError):
            await service.count()
        assert [each["detail"].rpartition(": ")[2] for each in faults.status()] == ["no room"]
        kernel.fault = ""
        await service.count()
        assert faults.status() == []

    asyncio.run(run())
