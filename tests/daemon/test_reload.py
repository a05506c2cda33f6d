"""Reloads and trials, with a list in place of the gateway."""

import asyncio
import ipaddress
from types import SimpleNamespace

import pytest

from inline.daemon import reload
from inline.daemon.reload import Overrides, load_rules_file
from inline.daemon.systemd import Notifier
from inline.errors import BadInputError, InlineError

OVERRIDES = Overrides(servers=(ipaddress.ip_network("198.51.100.0/24"),))
REFUSED_LIMIT = 13


class Gateway:
    def __init__(self, file, overrides=OVERRIDES):
        self.file = file
        self.now = 0
        self.applied = []
        file.write_text("dns.responses_per_second = 1")
        self.reloader = reload.Reloader(
            load_rules_file(file, overrides), overrides, self._apply, Notifier({})
        )

    async def _apply(self, rules, *, going_back):
        self.applied.append(rules.dns.responses_per_second)
        if rules.dns.responses_per_second == REFUSED_LIMIT:
            raise InlineError("the kernel said no")

    def reload(self, limit, more="", confirm=None):
        self.file.write_text(f"dns.responses_per_second = {limit}\n{more}")
        return asyncio.run(self.reloader.reload(confirm=confirm))

    def at(self, now):
        self.now = now
        return asyncio.run(self.reloader.end_overdue_trial())

    @property
    def limit(self):
        return self.reloader.loaded.rules.dns.responses_per_second


@pytest.fixture
def gateway(tmp_path, monkeypatch):
    gateway = Gateway(tmp_path / "rules.toml")
    monkeypatch.setattr(
        reload, "time", SimpleNamespace(monotonic=lambda: gateway.now, time=lambda: gateway.now)
    )
    return gateway


def test_key_that_needs_a_restart_is_named_and_nothing_is_applied(gateway):
    with pytest.raises(InlineError, match=r"gateway\.workers: changing it needs a restart"):
        gateway.reload(2, "gateway.workers = 2")
    assert (gateway.limit, gateway.applied) == (1, [])


def test_reload_that_fails_halfway_is_rolled_back(gateway):
    with pytest.raises(InlineError, match="the kernel said no"):
        gateway.reload(REFUSED_LIMIT)
    assert (gateway.limit, gateway.applied) == (1, [REFUSED_LIMIT, 1])
    assert gateway.reloader.status()["last_reload_error"] == "the kernel said no"
    assert gateway.reload(2)["last_reload_error"] is None


def test_command_line_holds_across_a_reload(tmp_path):
    gateway = Gateway(tmp_path / "rules.toml", Overrides(OVERRIDES.servers, report_only=True))
    gateway.reload(2, "dns.report_only = false\ngateway.fail_open = false")
    rules = gateway.reloader.loaded.rules
    assert rules.only_reports(rules.dns) and rules.gateway.fail_open
    assert rules.gateway.servers == OVERRIDES.servers


def test_packet_rules_need_servers(tmp_path):
    with pytest.raises(BadInputError, match="--server"):
        Gateway(tmp_path / "rules.toml", Overrides())


def test_unconfirmed_reloads_fall_back_to_the_last_confirmed_rules(gateway):
    gateway.reload(2, confirm=60)
    gateway.at(50)
    gateway.reload(3, confirm=60)
    assert gateway.reload(4)["confirm_within_seconds"] == 60  # a plain reload confirms nothing
    gateway.at(109)
    assert gateway.limit == 4
    assert gateway.at(110) is False
    assert gateway.applied == [2, 3, 4, 1]
    with pytest.raises(InlineError, match="not confirmed in time"):
        asyncio.run(gateway.reloader.confirm())


def test_confirmed_rules_stay(gateway):
    gateway.reload(2, confirm=60)
    asyncio.run(gateway.reloader.confirm())
    gateway.at(1000)
    assert gateway.applied == [2]


def test_unconfirmed_daemon_must_stop_even_after_a_reload(gateway):
    gateway.reloader.start_trial(60, None)
    gateway.reload(2, confirm=60)
    assert [gateway.at(59), gateway.at(60)] == [False, True]
