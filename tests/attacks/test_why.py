"""What was dropped is kept, and `inline why` tells each customer of their own, here with no daemon."""

import asyncio
import json
import shutil
import time
from collections import Counter
from ipaddress import ip_network
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from inline.attacks.drops import HOUR, MAX_COUNTS, DropStore, Hour, Key
from inline.attacks.merger import Merger
from inline.attacks.page import attack_page
from inline.attacks.store import AttackStore, stored_form
from inline.cli import build_app
from inline.cli._why_lines import why_lines
from inline.daemon.drops import DropService
from inline.engine.attack_counter import AttackCounter
from inline.engine.drops import MAX_SERVERS, DropCounter
from inline.engine.floods.filter import Filter, Match
from inline.engine.floods.policy import FLOOD_FILTER
from inline.engine.floods.record_health import Health
from inline.engine.leases import filter_lease
from inline.errors import BadInputError, InlineError
from inline.rules import load_rules
from inline.units import SECOND
from inline.wire.address import address_of
from tests.attacks.samples import NOON, attack
from tests.packets import SERVER, response
from tests.script import Script, ms

ACME, OTHER, CLIENT = "198.51.100.20", "198.51.100.21", "192.0.2.7"
RULES = f"""
[gateway]
servers = ["198.51.100.0/24", "2001:db8:20::/48"]
state_dir = "%s"
[[host]]
name = "Acme"
addresses = ["{ACME}", "2001:db8:20::/56"]
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rules.toml").write_text(RULES % tmp_path)
    return tmp_path


def keep(folder, hour, *counts, episodes=()):
    rows = Counter({Key(*key): packets for *key, packets in counts})
    DropStore(folder).add(NOON + hour * HOUR, Hour(rows, list(episodes)))


def run(folder, *words, since="2026-01-01T00:00Z"):
    arguments = [*words, "--since", since, "--rules", str(folder / "rules.toml")]
    return CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False).stdout


def service_in(folder):
    async def ask_all(_):
        return {}

    return DropService(load_rules(folder / "rules.toml"), SimpleNamespace(ask_all=ask_all))


def episode(packets, last, reason="flood_filter"):
    times = {"first": NOON, "last": NOON + last, "packets": packets, "peak_rate": 0, "limit": 0}
    names = {"network": f"{CLIENT}/32", "reason": reason, "rule": "floods.packets_per_second"}
    return {**names, "subject": "\x1b[2J", **times, "enforced": True}


def test_a_customer_is_told_of_their_own_drops_by_hour_and_reason(folder):
    keep(folder, 0, (ACME, "drop", "flood_filter", 1000), (OTHER, "drop", "tcp_stray", 77_777))
    keep(folder, 0, (ACME, "drop", "flood_filter", 200))
    keep(folder, 1, ("2001:db8:20::1", "slip", "dns_byte_rate", 30), (ACME, "accept", "tcp_max_open", 4))
    assert run(folder, "why", "acme").splitlines()[1:7] == [
        "Since 2026-01-01T00:00:00Z, Inline dropped 1,200 packets and slipped 30 packets of its traffic.",
        "Report-only let 4 packets pass that it would have limited.",
        "  Hour                  Packets  Fate           Reason",
        "  2026-01-01T12:00:00Z  1,200    dropped        flood_filter",
        "  2026-01-01T13:00:00Z  4        only reported  tcp_max_open",
        "  2026-01-01T13:00:00Z  30       slipped        dns_byte_rate",
    ]
    later = json.loads(run(folder, "why", ACME, "--json", since="2026-01-01T13:30Z"))
    assert [(each["hour"], each["packets"]) for each in later["drops"]] == [(NOON + HOUR, 4)]
    assert "dropped 78,977 packets" in run(folder, "why", "198.51.100.0/24")
    assert "Inline dropped nothing" in run(folder, "why", "198.51.100.22")


def test_what_was_counted_for_many_is_admitted_with_no_figure_and_no_neighbour(folder):
    keep(folder, 0, ("198.51.100.0/24", "drop", "flood_filter", 77_777), ("", "drop", "blocked", 77_777))
    merger, start = Merger(), NOON * SECOND
    for host in range(20, 24):
        counter = AttackCounter("udp_flood", f"198.51.100.{host}", "udp")
        counter.add(77_777 if host > 20 else 5000, 0, start, start + SECOND)
        merger.receive("floods", [counter.report(start + 2 * SECOND)], start + 2 * SECOND)
    AttackStore(folder).write([stored_form(each) for each in [*merger.under_way(), attack(OTHER, public="")]])

    text, data = run(folder, "why", "acme"), run(folder, "why", "acme", "--json")
    assert "counted no drop for it alone" in text and "may be among them" in text
    assert "dropped, flood_filter" in text and "dropped, blocked" in text and "a wider attack" in text
    for secret in ("77,777", "77777", OTHER, "198.51.100.0/24", "198.51.100.20/30", "NTP"):
        assert secret not in text + data


@pytest.mark.parametrize("target", ["192.0.2.0/24", f"{CLIENT} from {ACME}"])
def test_a_flood_that_a_server_sends_is_its_customers_and_its_page_names_only_the_victim(folder, target):
    merger, counter = Merger(), AttackCounter("udp_amplification", target, "udp")
    counter.server, counter.detail, start = ACME, f"{ACME} answers", NOON * SECOND
    counter.add(5000, 0, start, start + SECOND)
    merger.receive("floods", [counter.report(start + 2 * SECOND)], start + 2 * SECOND)
    [record] = merger.under_way()
    record.add_health(Health(ACME, "udp", 27020, 10, 10, False))
    AttackStore(folder).write([stored_form(record)])
    assert f"UDP amplification on {target} for" in run(folder, "why", "acme")
    assert record.id in run(folder, "attacks", "--target", ACME)
    assert "UDP" not in run(folder, "why", OTHER) + run(folder, "why", CLIENT)
    page = attack_page(record.to_json(with_timeline=True))
    assert ACME not in page and "192.0.2." in page and "UDP port 27020 kept answering" in page


def test_a_client_is_told_what_was_lost_and_of_no_customers_attack(folder):
    AttackStore(folder).write([stored_form(attack(OTHER, public=""))])
    keep(folder, 0, (OTHER, "drop", "flood_filter", 9), episodes=[episode(3, 10)])
    keep(folder, 1, (OTHER, "drop", "tcp_syn_retry", 9), episodes=[episode(5, HOUR + 10)])
    text = run(folder, "why", CLIENT)
    assert "At least 5 packets limited by floods.packets_per_second, and lost." in text
    assert text.count("limited by") == 1 and r"\x1b[2J" in text and "\x1b" not in text
    assert "T13:00:00Z: they may have been lost, by flood_filter." in text
    assert "T14:00:00Z: they may have been delayed, by tcp_syn_retry." in text
    assert OTHER not in text + run(folder, "why", CLIENT, "--json") and "NTP" not in text


def test_why_keeps_outside_text_inert_and_admits_a_silent_worker(folder):
    decision = {"type": "block", "address": CLIENT, "expires": None, "origin": "log", "reason": "\x1b[2J"}
    live = {"is_running": True, "decisions": [decision], "remembered_since": 0, "evicted_until": 97}
    why = json.loads(run(folder, "why", CLIENT, "--json")) | live | {"silent_workers": ["dns-1"]}
    assert list(why_lines(why, now=100)) == [
        "192.0.2.7 has these decisions:",
        r"  block 192.0.2.7, from log: \x1b[2J",
        "It has no record of being limited since 2026-01-01T00:00:00Z.",
        "Its own may be missing: records as recent as 3s ago were evicted to make room.",
        "This may be incomplete: dns-1 did not answer.",
    ]


@pytest.mark.parametrize(
    ("target", "count"), [(" ACME ", 1), (ACME, 1), ("198.51.100.0/24", 2), ("203.0.113.5", 1), ("::/0", 0)]
)
def test_attacks_are_picked_by_address_network_or_name(folder, target, count):
    attacks = attack(ACME, public=""), attack(OTHER, public="203.0.113.5")
    AttackStore(folder).write([stored_form(each) for each in attacks])
    assert len(json.loads(run(folder, "attacks", "--target", target, "--json"))) == count


@pytest.mark.parametrize("words", [("why", "acne"), ("attacks", "--target", "acne")])
def test_an_unknown_name_is_an_error_and_not_an_empty_answer(folder, words):
    with pytest.raises(BadInputError, match=r"acne: is not .* the name of a \[\[host]]"):
        run(folder, *words)


def test_a_worker_counts_slips_and_drops_for_the_server_that_answered():
    script = Script("[dns]\nresponses_per_second = 10")
    for at in range(50):
        script.judge(ms(at), response())
    assert sorted(script.engine.journal.drops.take()) == [
        (*address_of(SERVER), verdict, "dns_response_rate", 20) for verdict in ("drop", "slip")
    ]
    assert script.engine.journal.drops.take() == []


def test_a_carpet_is_counted_whole_in_bounded_room_and_costs_others_no_detail(folder):
    service, worker = service_in(folder), DropCounter()
    for number in range(3 * MAX_COUNTS):
        worker.add(address_of(f"2001:db8:20:{number:x}::1"), FLOOD_FILTER.dropped, 1)
        if number % 600 == 599:
            drops = worker.take()
            assert len(drops) == MAX_SERVERS + 1
            service.receive(drops)
            worker.add(address_of(ACME), FLOOD_FILTER.dropped, 1)
    service.receive(worker.take())
    asyncio.run(service.save())
    counts = sum((each.counts for each in DropStore(folder).read(pytest.fail)[0].values()), Counter())
    assert len(counts) <= MAX_COUNTS and counts.total() == 3 * MAX_COUNTS + 20
    assert counts[ACME, "drop", "flood_filter"] == 20


@pytest.mark.parametrize(
    ("to", "source", "server", "host"),
    [
        (ACME, None, ACME, "Acme"),
        (CLIENT, ACME, ACME, "Acme"),
        ("198.51.100.0/24", None, "198.51.100.0/24", None),
        ("203.0.113.5", None, "", None),  # it may be anybody's public address
        (None, CLIENT, "", None),
    ],
)
def test_an_operators_filter_is_counted_for_the_server_that_it_names(folder, to, source, server, host):
    service, match = service_in(folder), Match(*(each and ip_network(each) for each in (to, source)))
    service.count_leased(filter_lease(Filter(match, 0, "manual", "")), "drop", "filter", 5)
    [hour] = asyncio.run(service.read(0))[0].values()
    assert hour.counts == {(server, "drop", "filter"): 5}
    assert [each.labels[0] for each in service.metrics()] == [host] * bool(host)


def test_what_cannot_be_saved_waits_and_is_still_told(folder):
    async def scene():
        service.count_leased(
            filter_lease(Filter(Match(ip_network(ACME)), 0, "manual", "")), "drop", "filter", 5
        )
        (folder / "drops").touch()
        with pytest.raises(InlineError, match="drops are not being saved"):
            await service.save()
        assert service.store_fault
        (folder / "drops").unlink()
        assert await service.read(0) != DropStore(folder).read(pytest.fail)
        await service.save()
        await service.save()

    service = service_in(folder)
    asyncio.run(scene())
    assert "dropped 5 packets" in run(folder, "why", ACME) and service.store_fault is None


def test_a_damaged_hour_is_set_aside_and_the_oldest_make_room(folder):
    store, warnings = DropStore(folder), []
    for hour in range(3):
        keep(folder, hour, (ACME, "drop", "filter", 1))
        time.sleep(0.01)  # files make room in the order of their times
    (store.folder / "20260101-14.json").write_text('{"version": 1, "counts": [[1]]}')
    assert len(store.read(warnings.append)[0]) == 2 and "is damaged" in warnings[0]
    keep(folder, 2, (ACME, "drop", "filter", 1))
    assert (store.folder / "20260101-14.damaged").exists()
    store.prune(keep_seconds=HOUR, quota_bytes=2 * 4096)
    assert "The oldest drops on record are from 2026-01-01T13:00:00Z" in run(folder, "why", ACME)


def test_format_1_opens_whole(folder):
    shutil.copytree(Path(__file__).parent / "stores/drops-1", folder / "drops")
    assert "dropped 1,200 packets and slipped 30 packets" in run(folder, "why", "acme")
    assert "117 packets limited by dns.responses_per_second, and lost or sent to TCP" in run(
        folder, "why", CLIENT
    )
