"""`inline filters` with no daemon."""

import json
import shutil
import time
from pathlib import Path

import pytest

from inline.cli import _decisions
from inline.cli import filters as command
from inline.errors import InlineError
from inline.filters import store
from tests.decisions.builders import pass_time, run_command

SERVER, ME, GATEWAY = "198.51.100.50", "198.18.9.9", "192.0.2.1"
NTP = ("--to", SERVER, "--protocol", "udp", "--source-port", "123")


@pytest.fixture
def inline(tmp_path, capsys, monkeypatch):
    # These tests must neither touch the host's own chains nor depend on the host.
    monkeypatch.setattr(command, "_write_directly", lambda *_: False)
    monkeypatch.setattr(_decisions, "_update_kernel", lambda *_: False)
    for module in (command, _decisions):
        monkeypatch.setattr(module, "running_daemon", lambda: None)
    monkeypatch.setenv("SSH_CONNECTION", f"{ME} 50000 {GATEWAY} 22")
    rules = tmp_path / "rules.toml"
    rules.write_text(f'[gateway]\nservers = ["198.51.100.0/24"]\nstate_dir = "{tmp_path}/state"\n')
    return lambda *words: run_command(capsys, *words, "--rules", rules)


@pytest.fixture
def listed(inline):
    return lambda: json.loads(inline("filters", "list", "--json").out)


def test_a_filter_is_stored_listed_and_logged_until_it_expires(inline, listed, monkeypatch):
    added = inline("filters", "add", *NTP, "--source-port", "1900,1901", "--duration", "1h", "--reason", "x")
    assert "for 1h: drop to 198.51.100.50, protocol udp, source ports 123 1900-1901" in added.out
    assert "takes effect when it starts" in added.err
    [found] = listed()
    fields = {"to": SERVER, "protocol": "udp", "source_ports": [123, "1900-1901"], "origin": "manual"}
    assert fields.items() <= found.items()
    assert found["expires"] == pytest.approx(time.time() + 3600, abs=30)
    [entry] = json.loads(inline("decisions", "log", "--json").out)
    assert (entry["action"], entry["type"], entry["subject"]) == ("added", "filter", found["match"])
    pass_time(monkeypatch, 3602)
    assert listed() == []


def test_the_same_match_again_changes_the_filter_and_keeps_its_id(inline, listed):
    [first] = json.loads(inline("filters", "add", *NTP, "--json").out)
    inline("filters", "add", *NTP, "--limit", "50")
    assert [(each["id"], each["limit"]) for each in listed()] == [(first["id"], 50)]


def test_filters_are_deleted_by_id_by_options_or_all_at_once(inline, listed):
    for port in "1234":
        inline("filters", "add", "--to", SERVER, "--protocol", "udp" if port < "3" else "tcp", "--port", port)
    first = listed()[0]["id"]
    for words in ([first, "ffffffff"], ["--port", "9"], []):
        assert inline("filters", "delete", *words).code != 0
    assert len(listed()) == 4
    for words, left in [([first], [2, 3, 4]), (["--protocol", "tcp"], [2]), (["--all"], [])]:
        assert inline("filters", "delete", *words).code == 0
        assert [each["ports"][0] for each in listed()] == left


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "would match every packet"),
        (["--to", "198.51.100.500"], "--to 198.51.100.500: must be an address"),
        (["--from", "\x1b[2J"], r"--from \x1b[2J: must be an address"),
        (["--source-port", "123,70000"], "--source-port 70000: must be 0 to 65535"),
        (["--protocol", "udp -j ACCEPT"], "--protocol udp -j ACCEPT: must be icmp"),
        (["--protocol", "icmp", "--port", "80"], "has ports, so its protocol must be tcp or udp"),
        (["--port", "80,27,015"], "--port 27,015: must be 0 to 65535"),
        ([*NTP, "--limit", "10.000"], "--limit 10.000: could be 10 or 10000"),
        ([*NTP, "--limit", "-1"], "--limit -1: must be"),
        ([*NTP, "--duration", "soon"], "--duration soon: must be"),
        ([*NTP, "--duration", "0"], "--duration 0: must be"),
        ([*NTP, "--reason", "x" * 201], "has a reason of over 200 characters"),
    ],
)
def test_a_wrong_filter_names_its_option_and_changes_nothing(inline, tmp_path, words, complaint):
    ran = inline("filters", "add", *words)
    assert (ran.code, ran.out) == (2, "")
    assert complaint in ran.err
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    ("words", "is_refused"),
    [
        (["--from", "198.18.0.0/16"], True),
        (["--to", GATEWAY, "--protocol", "tcp", "--port", "20-25", "--limit", "9"], True),
        (["--to", ME], True),
        (["--from", GATEWAY, "--source-port", "22"], True),
        (["--to", "0.0.0.0/0", "--tcp-flags", "ack"], True),
        (["--from", ME, "--protocol", "udp"], False),
        (["--from", ME, "--port", "80"], False),
        (["--from", ME, "--to", SERVER], False),
        (["--to", "::/0"], False),
        (["--port", "22"], False),
    ],
)
def test_covering_the_callers_ssh_connection_takes_force(inline, listed, words, is_refused):
    assert ("--force" in inline("filters", "add", *words).err) == is_refused
    assert len(listed()) == (not is_refused)
    assert inline("filters", "add", *words, "--force").code == 0


def test_their_number_is_capped_but_one_can_still_be_changed(inline, listed, monkeypatch):
    monkeypatch.setattr(store, "MAX_FILTERS", 2)
    ran = [inline("filters", "add", "--port", port) for port in "1232"]
    assert [each.code for each in ran] == [0, 0, 2, 0]
    assert "2 manual filters, which is the most" in ran[2].err


def test_a_filter_that_the_kernel_refuses_leaves_the_old_one(inline, listed, monkeypatch):
    def refuse(*_):
        raise InlineError("iptables-restore has no `hashlimit` extension here")

    inline("filters", "add", *NTP)
    with monkeypatch.context() as patch:
        patch.setattr(command, "ask", refuse)
        ran = inline("filters", "add", *NTP, "--limit", "5")
    assert (ran.code, "hashlimit" in ran.err) == (1, True)
    assert [each["limit"] for each in listed()] == [0]


def test_a_reason_cannot_drive_the_terminal(inline):
    inline("filters", "add", *NTP, "--reason", "\x1b[2J[bold]\udcff")
    assert inline("filters", "list").out.splitlines()[1].endswith(r"\x1b[2J[bold]\udcff")


def test_the_filters_in_a_store_of_version_2_open(listed, tmp_path):
    (tmp_path / "state").mkdir()
    shutil.copy(Path(__file__).parents[1] / "decisions/stores/version-2.db", tmp_path / "state/decisions.db")
    assert [(each["origin"], each["match"]) for each in listed()] == [("manual", "protocol udp")]


def test_blocking_a_protected_address_names_the_filters_that_would_work(inline):
    warning = inline("decisions", "add", SERVER).err
    assert "a block changes nothing" in warning
    assert f"inline filters add --to {SERVER}" in warning
    assert f"inline filters add --from {SERVER}" in warning
