"""Manual filters between gateways: the stores alone, and then through the mock broker."""

import asyncio
import contextlib
import json
import time

import pytest

from inline.decisions.kafka.messages import read_record
from inline.decisions.service import DecisionService
from inline.filters import store as store_module
from inline.filters.sharing import FilterSharing, read_change, write_change
from inline.filters.store import FilterStore, ManualFilter
from inline.rules.filters import FilterRules
from tests.decisions.builders import NoSets, live, rules_in, summary
from tests.decisions.kafka.broker import PRODUCE, Broker

TOPIC = "inline_decisions"
TOPIC_AUTHORIZATION_FAILED = 29


def manual(port, limit=0, seconds=3600):
    keys = {"from": "203.0.113.0/24", "protocol": "udp", "ports": [port], "limit": limit}
    return ManualFilter(FilterRules.model_validate(keys), round(time.time()) + seconds)


def limits(store):
    return sorted(each.table.limit for each in store.read())


def sent_by(store):
    messages = (json.loads(write_change(each, "edge1")[1]) for each in store.own_changes())
    return [read_change(each, time.time()) for each in messages]


@pytest.fixture
def stores(tmp_path):
    return [FilterStore(tmp_path / name, pytest.fail) for name in "abc"]


def test_the_latest_change_wins_in_any_order_and_is_not_passed_on(stores):
    a, b, c = stores
    a.add(manual(1, limit=10))
    added = sent_by(a)
    a.add(manual(1, limit=20))
    b.merge(sent_by(a))
    b.merge(added)
    assert [each.table for each in b.read()] == [manual(1, limit=20).table] and sent_by(b) == []
    b.delete(lambda _: True)
    for changes in (sent_by(b), added, sent_by(a)):
        c.merge(changes)
    a.merge(sent_by(b))
    assert limits(a) == limits(c) == sent_by(a) == []


def test_a_removal_beats_a_filter_from_a_clock_that_is_ahead(stores):
    a, b, c = stores
    a.add(manual(1))
    early = [each._replace(changed=each.changed + 60_000) for each in sent_by(a)]
    b.merge(early)
    b.delete(lambda _: True)
    c.merge([*sent_by(b), *early])
    assert c.read() == []


def test_a_filter_that_one_gateway_has_no_use_for_stays_on_the_others(stores):
    a, b, _ = stores
    a.add(manual(1))
    b.merge(sent_by(a))
    b.delete(lambda _: True, logged=False)
    b.merge(sent_by(a))
    assert b.read() == sent_by(b) == []


def test_other_gateways_cannot_add_without_end(stores, tmp_path, monkeypatch):
    for port in (1, 2, 3):
        stores[0].add(manual(port))
    monkeypatch.setattr(store_module, "MAX_FILTERS", 2)
    full = FilterStore(tmp_path, (warnings := []).append)
    full.merge(sent_by(stores[0]))
    assert len(full.read()) == 2 and warnings == ["there are 2 manual filters; one from edge1 is left out"]


@pytest.mark.parametrize(
    "spoilt",
    [{"filter": {"ports": "x"}}, {"filter": 7}, {"changed": 1 << 62}, {"expires": 1 << 62}, {"match": None}],
)
def test_junk_is_refused_and_no_filter_is_taken_for_a_decision(stores, spoilt):
    stores[0].add(manual(1))
    _, message = write_change(stores[0].own_changes()[0], "edge1")
    with pytest.raises(ValueError):
        read_change(json.loads(message) | spoilt, time.time())
    with pytest.raises(ValueError, match="its format"):
        read_record(message, time.time())


def test_filters_travel_both_ways_beside_decisions_and_after_a_refusal(stores, tmp_path):
    broker, (a, b, _) = Broker(), stores

    @contextlib.asynccontextmanager
    async def gateway(name, store):
        service = DecisionService(rules_in(tmp_path / name, broker.rules), NoSets)
        sharing = FilterSharing(store, service)
        await service.start()
        yield service, sharing
        await service.stop()

    async def story():
        async def exchange_until(condition):
            async with asyncio.timeout(40):
                while not condition():
                    await asyncio.gather(from_a.exchange(), from_b.exchange(), asyncio.sleep(0.02))

        a.add(manual(1, limit=10))  # while Inline is stopped
        async with gateway("a", a) as (at_a, from_a), gateway("b", b) as (at_b, from_b):
            await at_a.add([live("block", "203.0.113.7")])
            await exchange_until(lambda: limits(b) == [10] and summary(at_b.in_force()))
            await exchange_until(lambda: at_b.kafka.outcomes["report", "sent"])
            broker.refuse(PRODUCE, TOPIC_AUTHORIZATION_FAILED, 1)
            b.delete(lambda _: True)
            b.add(manual(2, limit=20))
            from_b.is_due = True
            await exchange_until(lambda: limits(a) == [20])

    asyncio.run(story())
    assert sorted(each["format"] for each in broker.read(TOPIC)) == [1, 2, 2, 2]
