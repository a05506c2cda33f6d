"""Steps of the wall clock, and reboots."""

import asyncio
import time

import pytest

from inline.decisions import clock
from inline.decisions.editor import Editor, Selection
from inline.filters.store import FilterStore, ManualFilter, ManualFilters
from inline.rules.filters import FilterRules
from tests.decisions.builders import live, pass_time, rules_in, serving, step_clock, until

ME, OTHER = "203.0.113.7", "203.0.113.8"
DAY = 86400
STEPS = pytest.mark.parametrize("step", [60 * DAY, -60 * DAY], ids=["forward", "back"])


@pytest.fixture
def editor(tmp_path):
    editor = Editor(rules_in(tmp_path), pytest.fail)
    editor.add([live("block", ME, 30 * DAY, origin="manual")])
    return editor


def days_left(decisions):
    return {each.subject: round((each.expires - time.time()) / DAY) for each in decisions}


def reboot(monkeypatch, seconds_off):
    monkeypatch.setattr(clock, "boot_id", lambda: "a later boot")
    start = time.monotonic()
    monkeypatch.setattr(clock, "_uptime", lambda: time.monotonic() - start)
    step_clock(monkeypatch, seconds_off)


@STEPS
def test_the_daemon_and_its_mirrors_keep_the_time_that_was_left(editor, tmp_path, monkeypatch, caplog, step):
    mirror = {}

    async def story():
        async with serving(tmp_path) as service:
            service.subscribe(lambda added, _: mirror.update((each.key, each) for each in added))
            step_clock(monkeypatch, step)
            await service.add([live("deny", OTHER, 2 * DAY)])
            await service.refresh()
            for back in (-step, 0):
                await until(lambda: days_left(mirror.values()) == {ME: 30, OTHER: 2})
                assert days_left(service.in_force()) == days_left(editor.read()) == {ME: 30, OTHER: 2}
                step_clock(monkeypatch, back)
            pass_time(monkeypatch, 3 * DAY)
            assert days_left(service.in_force()) == {ME: 27}

    asyncio.run(story())
    assert caplog.text.count("by 60d; decisions keep the time") == 2


@STEPS
def test_a_start_or_a_command_under_a_wrong_clock_loses_nothing(editor, tmp_path, monkeypatch, step):
    async def story():
        async with serving(tmp_path) as service:
            return days_left(service.in_force())

    step_clock(monkeypatch, step)
    editor.add([live("block", OTHER, 2 * DAY, origin="manual")])
    assert asyncio.run(story()) == {ME: 30, OTHER: 2}
    step_clock(monkeypatch, -step)
    assert days_left(editor.read()) == {ME: 30, OTHER: 2}


@STEPS
def test_a_step_before_a_reboot_is_remembered_and_the_time_off_is_counted(editor, monkeypatch, step):
    step_clock(monkeypatch, step)
    editor.add([live("block", OTHER, 2 * DAY, origin="manual")])
    reboot(monkeypatch, 5 * DAY)
    assert days_left(editor.read()) == {ME: 25}


def test_a_host_that_boots_in_the_past_stretches_nothing(editor, monkeypatch):
    reboot(monkeypatch, -9000 * DAY)
    editor.add([live("block", OTHER, 2 * DAY, origin="manual")])
    assert days_left(editor.read()) == {ME: 30, OTHER: 2}
    step_clock(monkeypatch, 9000 * DAY)
    assert days_left(editor.read()) == {ME: 30, OTHER: 2}


def test_a_host_that_boots_in_the_future_gets_its_decisions_back_with_its_clock(
    editor, tmp_path, monkeypatch
):
    async def story():
        async with serving(tmp_path) as service:
            assert service.in_force() == []
            await service.add([live("deny", OTHER, 2 * DAY)])
            await service.refresh()
            step_clock(monkeypatch, -100 * DAY)
            await until(lambda: days_left(service.in_force()) == {ME: 25, OTHER: 2})

    reboot(monkeypatch, 105 * DAY)  # of which it was off for 5
    asyncio.run(story())
    editor.add([live("block", ME, 1, origin="import")])
    editor.delete(Selection(origin="import"))
    assert days_left(editor.read()) == {ME: 25, OTHER: 2}
    ages = [round((time.time() - each.time) / DAY) for each in editor.read_log(Selection(), 0, None)]
    assert ages == [5, 0, 0, 0]


def test_a_host_that_boots_in_the_future_gets_its_manual_filters_back_too(tmp_path, monkeypatch):
    def add(port, days):
        table = FilterRules.model_validate({"protocol": "udp", "ports": [port]})
        FilterStore(tmp_path, pytest.fail).add(ManualFilter(table, round(time.time()) + days * DAY))

    def left():
        asyncio.run(daemons.load())
        return [round((each.expires - time.time()) / DAY) for each in daemons.stored]

    add(1, days=30)
    add(2, days=2)
    reboot(monkeypatch, 105 * DAY)  # of which it was off for 5
    daemons = ManualFilters(tmp_path)
    assert left() == []
    add(3, days=7)
    step_clock(monkeypatch, -100 * DAY)
    assert daemons.has_clock_stepped() and left() == [25, 7]
