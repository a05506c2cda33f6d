"""Short ways to say a decision, to run a command and to wait for a service."""

import asyncio
import sys
import time
from contextlib import asynccontextmanager
from typing import NamedTuple

import pytest

from inline.cli import main
from inline.decisions import clock
from inline.decisions.ipset_sync import IpsetSync
from inline.decisions.model import Decision
from inline.decisions.service import DecisionService
from inline.rules.load import parse_rules

NOW = 2_000_000_000


def manual(kind, address, seconds=100, now=NOW, origin="manual", **parts):
    return Decision.make(address, kind, now=now, seconds=seconds, origin=origin, **parts)


def automatic(kind, address, seconds=100, now=NOW, origin="log", **parts):
    return manual(kind, address, seconds, now, origin, **parts)


def live(kind, address, seconds=600, origin="log", **parts):
    return manual(kind, address, seconds, time.time(), origin, **parts)


def step_clock(monkeypatch, seconds):
    """Only this process sees the step: the machine's own clock is left alone."""
    wall = time.time
    monkeypatch.setattr(time, "time", lambda: wall() + seconds)


def pass_time(monkeypatch, seconds):
    uptime = clock._uptime
    monkeypatch.setattr(clock, "_uptime", lambda: uptime() + seconds)
    step_clock(monkeypatch, seconds)


def summary(decisions):
    return sorted(f"{decision.type} {decision.subject}" for decision in decisions)


def rules_in(state_dir, rules=""):
    return parse_rules(f'gateway.state_dir = "{state_dir}"\n{rules}')


class NoSets(IpsetSync):
    """Leaves the kernel alone, so that a service can run without root."""

    async def fill_early(self, blocks):
        pass

    async def push(self):
        pass


@asynccontextmanager
async def serving(state_dir, rules=""):
    service = DecisionService(rules_in(state_dir, rules), NoSets)
    await service.start()
    try:
        yield service
    finally:
        await service.stop()


async def until(condition):
    async with asyncio.timeout(40):
        while not condition():
            await asyncio.sleep(0.01)


def metric_value(service, metric, *labels):
    return next(each.value for each in service.metrics() if (each.metric, each.labels) == (metric, labels))


class Ran(NamedTuple):
    code: int
    out: str
    err: str


def run_command(capture, *words):
    """Runs `inline` in this process, which is twenty times as quick as starting one."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["inline", *map(str, words)])
        main()
    return Ran(ended.value.code, *capture.readouterr())
