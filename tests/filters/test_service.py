"""The daemon's list of filters, fed as a worker feeds it."""

import json
import time
from ipaddress import ip_address, ip_network

import pytest

from inline.daemon.worker_messages import Beat
from inline.engine.events import FilterUpdate
from inline.engine.floods.filter import Filter, Match
from inline.filters.service import FilterService
from inline.rules.filters import MAX_FILTERS
from tests.script import rules_of

NTP = Filter(
    Match(ip_network("198.51.100.50"), None, 17, (), ((123, 123),)), 0, "automatic", "NTP reflection"
)


def service_with(*updates, toml="[floods]"):
    service = FilterService(rules_of(toml))
    service.receive(updates)
    return service


def sent_by_a_worker(filter):
    beat = Beat(*[0] + [[]] * (len(Beat._fields) - 1))._replace(filter_updates=[FilterUpdate(filter, 6)])
    return Beat.parse(json.dumps(beat, default=str).encode()).filter_updates


def test_a_filter_crosses_from_the_worker_whole():
    assert sent_by_a_worker(NTP) == [FilterUpdate(NTP, 6)]


def test_a_worker_cannot_write_its_own_words_into_a_rule():
    with pytest.raises(ValueError, match="ACCEPT"):
        sent_by_a_worker(NTP._replace(match=NTP.match._replace(ports=((1, "2 -j ACCEPT"),))))


def test_an_automatic_filter_lapses_unless_it_is_renewed(monkeypatch):
    service = service_with(FilterUpdate(NTP, 600))
    assert [each["reason"] for each in service.to_json()] == ["NTP reflection"]
    later = time.monotonic() + 601
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert service.to_json() == []


def test_withdrawing_a_filter_spares_its_successor_with_another_limit():
    successor = NTP._replace(limit=9)
    service = service_with(FilterUpdate(NTP, 600), FilterUpdate(successor, 600), FilterUpdate(NTP, 0))
    assert [each["limit"] for each in service.to_json()] == [9]
    service.receive([FilterUpdate(successor, 0)])
    assert service.to_json() == []


@pytest.mark.parametrize("toml", ["", "floods.report_only = true", "report_only = true\n[floods]"])
def test_no_automatic_filter_is_kept_unless_floods_are_enforced(toml):
    assert service_with(FilterUpdate(NTP, 600), toml=toml).to_json() == []


def test_their_number_is_capped():
    filters = (NTP._replace(match=NTP.match._replace(ports=((port, port),))) for port in range(999))
    assert len(service_with(*(FilterUpdate(each, 600) for each in filters)).to_json()) == MAX_FILTERS


@pytest.mark.parametrize(
    ("address", "is_touched"),
    [("198.51.100.50", True), ("198.51.100.51", False), ("203.0.113.9", True), ("2001:db8::9", False)],
)
def test_why_names_the_filters_that_can_drop_an_addresss_packets(address, is_touched):
    assert bool(service_with(FilterUpdate(NTP, 600)).to_json(ip_address(address))) == is_touched
