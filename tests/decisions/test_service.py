import asyncio
import sqlite3
import sys
from contextlib import closing

import pytest

from inline.decisions.editor import Editor, Selection
from inline.decisions.service import DecisionService
from inline.decisions.store import Store
from inline.decisions.transaction import Transaction
from inline.errors import InlineError
from tests.decisions.builders import NoSets, live, metric_value, rules_in, serving, summary, until

ME = "203.0.113.7"


def stored(state_dir):
    return summary(Editor(rules_in(state_dir), pytest.fail).read())


def test_decisions_keep_their_expiry_across_reload_and_restart(tmp_path):
    decisions = {
        live("block", ME, reason="scraper"),
        live("deny", None, session="a+b", seen_on="example.org"),
    }

    async def story():
        async with serving(tmp_path) as service:
            await service.add(decisions)
            await service.apply(rules_in(tmp_path, "decisions.deny = ['198.18.0.1']"))
        async with serving(tmp_path) as service:
            assert set(service.in_force()) == decisions

    asyncio.run(story())


def test_subscribers_hear_of_an_operators_changes_and_of_expiry(tmp_path):
    heard = []
    editor = Editor(rules_in(tmp_path), pytest.fail)

    async def story():
        async with serving(tmp_path) as service:
            service.subscribe(lambda added, removed: heard.append((summary(added), summary(removed))))
            editor.add([live("block", ME, origin="manual")])
            await service.refresh()
            editor.delete(Selection())
            await until(lambda: len(heard) == 2)  # with no word from the command
            await service.add([live("deny", ME, 0.5)])
            await until(lambda: len(heard) == 4)

    asyncio.run(story())
    assert heard == [([f"block {ME}"], []), ([], [f"block {ME}"]), ([f"deny {ME}"], []), ([], [f"deny {ME}"])]


def test_evicted_and_newly_protected_addresses_leave_the_store(tmp_path):
    async def story():
        async with serving(tmp_path, "decisions.max_automatic = 2") as service:
            for host in (1, 2, 3):
                await service.add([live("block", f"198.18.0.{host}")])
                await service.refresh()
        async with serving(tmp_path, "gateway.servers = ['198.18.0.2']") as service:
            assert summary(service.in_force()) == ["block 198.18.0.3"]

    asyncio.run(story())
    assert len(Store(tmp_path, pytest.fail).transact(Transaction.records, writing=False)) == 1


@pytest.mark.parametrize("mishap", ["damaged", "emptied", "deleted"])
def test_a_lost_store_is_written_again_from_memory(tmp_path, mishap):
    async def story():
        async with serving(tmp_path) as service:
            await service.add([live("block", ME)])
            await service.refresh()
            (tmp_path / "junk").write_bytes(b"junk" * 2000 if mishap == "damaged" else b"")
            (tmp_path / "junk").replace(tmp_path / "decisions.db")
            if mishap == "deleted":
                (tmp_path / "decisions.db").unlink()
            await service.refresh()
            assert metric_value(service, "inline_decision_store_repairs_total") == (mishap != "deleted")
            assert bool(service.status()["store_repair"]) == (mishap != "deleted")

    asyncio.run(story())
    assert stored(tmp_path) == [f"block {ME}"]


def test_decisions_hold_while_the_store_fails_and_are_saved_afterwards(tmp_path):
    (tmp_path / "decisions.db").mkdir()

    async def story():
        async with serving(tmp_path) as service:
            await service.add([live("block", ME)])
            assert summary(service.about(ME)) == [f"block {ME}"]
            assert "decisions.db" in service.status()["store_fault"]
            assert metric_value(service, "inline_decisions_unsaved") == 1
            (tmp_path / "decisions.db").rmdir()
            await until(lambda: not service.status()["unsaved"])
            assert metric_value(service, "inline_decision_store_up") == 1
            assert stored(tmp_path) == [f"block {ME}"]

    asyncio.run(story())


def test_a_locked_store_does_not_hold_up_a_decision(tmp_path):
    async def story():
        async with serving(tmp_path) as service:
            with closing(sqlite3.connect(tmp_path / "decisions.db")) as other:
                other.execute("BEGIN EXCLUSIVE")
                assert await service.add([live("block", ME)])
                assert service.status()["unsaved"] == 1

    asyncio.run(story())
    assert stored(tmp_path) == [f"block {ME}"]


def test_the_log_names_what_traffic_and_the_gate_did(tmp_path):
    async def story():
        async with serving(tmp_path, "decisions.max_automatic = 1") as service:
            await service.remove(await service.add([live("block", ME)]))
            await service.add([live("deny", "198.18.0.2")])
            await service.add([live("deny", "198.18.0.3")])

    asyncio.run(story())
    entries = Editor(rules_in(tmp_path), pytest.fail).read_log(Selection(), 0, None)
    assert [(entry.who, entry.action, entry.subject) for entry in entries] == [
        ("log", "added", ME),
        ("web gate's admin", "deleted", ME),
        ("log", "added", "198.18.0.2"),
        ("log", "added", "198.18.0.3"),
        ("inline", "dropped", "198.18.0.2"),
    ]


def test_the_allows_are_known_before_the_start_in_both_spellings(tmp_path):
    rules = rules_in(tmp_path, "decisions.allow = ['2001:db8::/32']")
    made = [("allow", ME, ""), ("allow", "198.18.0.1", "*"), ("block", "198.18.0.2", "")]
    Editor(rules, pytest.fail).add([live(kind, at, origin="manual", site=site) for kind, at, site in made])
    allowed = asyncio.run(DecisionService(rules, NoSets).allowed(rules))
    assert {str(network) for network, _ in allowed} == {ME, "64:ff9b::cb00:7107", "2001:db8::/32"}


def test_a_start_does_not_wait_for_a_very_long_list(tmp_path, monkeypatch):
    monkeypatch.setattr("inline.decisions.service.MOST_TO_WAIT_FOR", 0)
    Editor(rules_in(tmp_path), pytest.fail).add([live("block", ME, origin="manual")])

    async def story():
        async with serving(tmp_path) as service:
            assert (service.status()["loading"], service.in_force()) == (True, [])
            await until(lambda: not service.status()["loading"])
            assert summary(service.in_force()) == [f"block {ME}"]
        async with serving(tmp_path) as service:
            await service.add([live("deny", ME)])  # and stop while it is still loading

    asyncio.run(story())
    assert stored(tmp_path) == [f"block {ME}", f"deny {ME}"]


def test_why_is_told_of_the_static_lists(tmp_path):
    rules = f"""
        decisions.block = ["203.0.113.0/24", "198.18.0.1"]
        decisions.site = [{{ names = ["a.test"], allow = ["{ME}"] }}]
    """

    async def story():
        async with serving(tmp_path, rules) as service:
            return [(each["type"], each["address"], each["site"]) for each in service.static_about(ME)]

    assert asyncio.run(story()) == [("block", "203.0.113.0/24", None), ("allow", ME, "a.test")]


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    monkeypatch.delitem(sys.modules, "inline.decisions.kafka.sync", raising=False)
    with pytest.raises(InlineError, match=r"pip install 'inline-gateway\[kafka\]'"):
        asyncio.run(serving(tmp_path, "kafka.brokers = ['127.0.0.1:1']").__aenter__())
