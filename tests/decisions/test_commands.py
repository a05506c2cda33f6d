"""`inline decisions` with no daemon."""

import json
import os
import subprocess
import sys
import time
from datetime import datetime
from functools import partial

import pytest

from inline.cli import _decisions
from inline.decisions import editor, log
from inline.decisions.host import ssh_client
from inline.decisions.needed_hosts import dependencies
from inline.decisions.prefix import Prefix
from tests.decisions.builders import live, pass_time, rules_in, run_command

ME, NET = "203.0.113.7", "203.0.113.0/24"


@pytest.fixture
def decisions(tmp_path, capsys, monkeypatch):
    # These tests must neither touch the host's own sets nor depend on the host.
    monkeypatch.setattr(_decisions, "_update_kernel", lambda *_: False)
    monkeypatch.setattr(_decisions, "running_daemon", lambda: None)
    monkeypatch.setattr(_decisions, "own_addresses", lambda: [Prefix.parse("192.0.2.1")])
    monkeypatch.setattr(_decisions, "ssh_client", partial(ssh_client, proc=tmp_path))
    monkeypatch.setattr(_decisions, "dependencies", partial(dependencies, root=tmp_path))
    monkeypatch.setenv("SSH_CONNECTION", "198.18.9.9 50000 192.0.2.1 22")
    rules = tmp_path / "rules.toml"
    rules.write_text(f'[gateway]\nservers = ["198.51.100.0/24"]\nstate_dir = "{tmp_path}/state"\n')
    return lambda *words: run_command(capsys, "decisions", *words, "--rules", rules)


@pytest.fixture
def listed(decisions):
    def listed(*words):
        found = json.loads(decisions("list", "--json", *words).out)
        return [f"{each['type']} {each['address'] or each['session']}" for each in found]

    return listed


@pytest.fixture
def list_file(tmp_path):
    def list_file(text, encoding="utf-8"):
        (tmp_path / "list").write_text(text, encoding)
        return tmp_path / "list"

    return list_file


def test_the_default_is_a_block_for_four_hours(decisions):
    before = time.time()
    added = decisions("add", ME, "--reason", "scraper")
    assert added.code == 0
    assert "takes effect when it starts" in added.err
    (found,) = json.loads(decisions("list", "--json").out)
    assert {"address": ME, "type": "block", "origin": "manual", "reason": "scraper"}.items() <= found.items()
    assert before <= datetime.fromisoformat(found["expires"]).timestamp() - 4 * 3600 <= time.time() + 1


def test_listing_nothing_makes_no_store(listed, tmp_path):
    assert listed() == []
    assert not (tmp_path / "state").exists()


def test_a_reason_cannot_drive_the_terminal(decisions):
    decisions("add", ME, "--reason", "\x1b[2J[bold]\n'; DROP TABLE decisions")
    assert decisions("list").out.splitlines()[1].endswith(r"\x1b[2J[bold]\n'; DROP TABLE decisions")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["add"], "name an address"),
        (["add", ME, "203.0.113.999"], '"203.0.113.999" is not an address'),
        (["add", ME, "--session", "abc"], "or else a --session"),
        (["add", ME, "--duration", "soon"], "--duration soon: the units are"),
        (["add", ME, "--duration", "0"], "more than 0 seconds"),
        (["add", ME, "--duration", "9" * 400], "at most 10 years"),
        (["add", ME, "--site", "https://example.org/"], "is not the name of one host"),
        (["delete"], "--all"),
        (["import", "/nonexistent"], "cannot be read"),
        (["import", "-", "--name", "a b"], "is not an origin"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(decisions, listed, words, complaint):
    ran = decisions(*words)
    assert (ran.code, listed()) == (2, [])
    assert complaint in ran.err


def test_an_allow_lifts_what_is_inside_it_and_overrules_the_rest(decisions, listed):
    decisions("add", ME, "203.0.0.0/16", "198.18.0.1")
    assert f"Lifted: block {ME}" in decisions("add", NET, "--type", "allow").out
    assert listed() == ["block 198.18.0.1", "block 203.0.0.0/16", f"allow {NET}"]
    assert "is allowed, so this has no effect" in decisions("add", ME).err
    assert "block (overruled)" in decisions("list", ME).out


def test_an_allow_for_one_site_lifts_only_that_sites_decisions(decisions, listed):
    decisions("add", ME)
    decisions("add", ME, "--type", "deny", "--site", "example.org")
    decisions("add", ME, "--type", "allow", "--site", "EXAMPLE.org")
    assert listed() == [f"block {ME}", f"allow {ME}"]


def test_list_and_delete_select_alike(decisions, listed):
    decisions("add", ME, "203.0.0.0/16", "2001:db8::/64")
    decisions("add", "--session", "a%2Bb", "--type", "challenge")
    assert listed(NET) == ["block 203.0.0.0/16", f"block {ME}"]
    assert listed("--type", "challenge") == listed("--session", "a+b") == ["challenge a+b"]
    assert "still under: block 203.0.0.0/16" in decisions("delete", NET).err
    assert listed("--type", "block") == ["block 203.0.0.0/16", "block 2001:db8::/64"]
    assert decisions("delete", ME).code == 1
    assert (decisions("delete", "--all").code, listed()) == (0, [])


@pytest.mark.parametrize("address", ["198.18.9.9", "198.18.0.0/15", "::ffff:198.18.9.9", "0.0.0.0/0"])
def test_blocking_your_own_ssh_connection_needs_force(decisions, listed, address):
    refused = decisions("add", ME, address)
    assert (refused.code, listed()) == (2, [])
    assert "SSH" in refused.err
    assert (decisions("add", address, "--force").code, len(listed())) == (0, 1)


def test_the_ssh_guard_covers_import_and_the_deletion_of_an_allow(decisions, listed, list_file):
    assert decisions("import", list_file(f"{ME}\n198.18.9.0/24")).code == 2
    decisions("add", "198.18.9.0/24", "--force")
    decisions("add", "198.18.9.9", "--type", "allow")
    assert decisions("delete", "198.18.9.9").code == 2
    assert (decisions("delete", "--all").code, listed()) == (0, [])


def test_what_leaves_ssh_alone_needs_no_force(decisions):
    assert decisions("add", "198.18.9.9", "--type", "deny").code == 0
    assert decisions("add", "198.18.9.9", "--site", "example.org").code == 0


def test_import_skips_our_own_hosts_unless_forced(decisions, listed, list_file):
    bogons = list_file(f"127.0.0.0/8\n192.0.2.0/24\n198.51.100.53\n{ME}\n")
    ran = decisions("import", bogons, "--json")
    assert json.loads(ran.out) == {"imported": 1, "skipped": 3, "removed": 0, "invalid": 0}
    assert "skipped 198.51.100.53, which covers a protected server" in ran.err
    decisions("import", bogons, "--force")
    assert len(listed()) == 4


def test_import_skips_and_names_what_the_gateway_depends_on(decisions, listed, list_file, tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/resolv.conf").write_text("# nameserver 198.18.0.1\nnameserver 198.18.1.53\n")
    (tmp_path / "etc/chrony.conf").write_text("server 198.18.2.123 iburst\n")
    with (tmp_path / "rules.toml").open("a") as rules:
        rules.write("[kafka]\nbrokers = ['[2001:db8::9]:9092']")
    ran = decisions("import", list_file("198.18.0.1\n198.18.1.0/24\n198.18.2.123\n2001:db8::/64"))
    assert listed() == ["block 198.18.0.1"]
    assert "skipped 198.18.1.0/24, which covers this gateway's resolver, 198.18.1.53" in ran.err
    assert "time server" in ran.err and "Kafka broker" in ran.err


def test_import_is_all_or_nothing_unless_told(decisions, listed, list_file):
    spoilt = list_file(f"{ME}\nnonsense\n")
    refused = decisions("import", spoilt)
    assert (refused.code, listed()) == (2, [])
    assert 'line 2: "nonsense"' in refused.err
    assert (decisions("import", spoilt, "--skip-invalid").code, listed()) == (0, [f"block {ME}"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_import_reads_any_usual_encoding(decisions, listed, list_file, encoding):
    decisions("import", list_file(f"# © Müller\r\n{ME}\r\n", encoding))
    assert listed() == [f"block {ME}"]


def test_replace_touches_one_list_and_a_failed_download_touches_none(decisions, listed, list_file):
    decisions("import", list_file("198.18.0.1\n198.18.0.2"), "--name", "drop")
    decisions("import", list_file("198.18.0.1"), "--name", "other")
    decisions("import", list_file("198.18.0.2\n198.18.0.3"), "--name", "drop", "--replace")
    assert decisions("import", list_file(""), "--name", "drop", "--replace").code == 2
    assert listed("--origin", "import:drop") == ["block 198.18.0.2", "block 198.18.0.3"]
    assert len(listed("--origin", "import")) == 3


def test_too_long_a_list_is_refused_whole(decisions, listed, list_file, monkeypatch):
    monkeypatch.setattr(editor, "MAX_BY_OPERATORS", 150)
    ran = decisions("import", list_file("\n".join(f"198.18.0.{host}" for host in range(200))))
    assert (ran.code, listed()) == (2, [])
    assert "over 150 decisions" in ran.err


def test_export_and_import_lose_nothing(decisions, list_file):
    decisions("add", "2001:db8::/48", "--duration", "90d", "--reason", "naïve")
    decisions("add", "--session", "a/b=", "--type", "deny", "--site", "example.org")
    decisions("add", NET, "--type", "allow")
    decisions("add", "198.18.0.1", "--site", "example.org")
    exported = decisions("export").out
    assert decisions("export", "--plain").out == "2001:db8::/48\n"
    decisions("delete", "--all")
    decisions("import", list_file(exported))
    assert decisions("export").out == exported


def test_a_stored_decision_that_todays_rules_would_refuse_can_be_deleted(decisions, listed, tmp_path):
    editor.Editor(rules_in(tmp_path / "state"), pytest.fail).add([live("block", "198.51.100.9")])
    assert listed() == ["block 198.51.100.9"]
    assert (decisions("delete", "198.51.100.9").code, listed()) == (0, [])


def logged(decisions, *words):
    entries = json.loads(decisions("log", "--json", *words).out)
    return [(each["action"], each["type"], each["subject"], each["count"]) for each in entries]


def test_the_log_says_who_did_what_and_keeps_what_has_expired(decisions, list_file, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "night\x1bshift")
    decisions("add", ME, "--duration", "1m", "--reason", "scraper")
    decisions("import", list_file("198.18.0.0/24"), "--name", "drop")
    decisions("delete", "198.18.0.0/16")
    assert logged(decisions) == [
        ("added", "block", ME, 1),
        ("imported", "block", "198.18.0.0/24", 1),
        ("deleted", "block", "198.18.0.0/24", 1),
    ]
    assert len(logged(decisions, "198.18.0.9")) == len(logged(decisions, "--origin", "import")) == 2
    assert logged(decisions, "--last", 1) == [("deleted", "block", "198.18.0.0/24", 1)]
    pass_time(monkeypatch, 120)
    assert logged(decisions, "--since", "1m") == []
    line = decisions("log", ME).out.splitlines()[1]
    assert r"night\x1bshift from 198.18.9.9  added" in line
    assert "(expired)  manual  scraper" in line


def test_a_long_list_is_counted_in_the_log_and_not_named(decisions, list_file, monkeypatch):
    monkeypatch.setattr(log, "MOST_NAMED", 2)
    decisions("import", list_file("198.18.0.1\n198.18.0.2\n198.18.0.3\n198.18.0.4\n198.18.0.5"))
    assert [entry[2:] for entry in logged(decisions)] == [("198.18.0.1", 1), ("198.18.0.2", 1), (None, 3)]


def test_a_translated_address_has_the_decisions_of_its_ipv4_client(decisions):
    decisions("add", NET)
    assert NET in decisions("list", f"64:ff9b::{ME}").out
    refused = decisions("add", "64:ff9b::198.18.9.9", "198.18.9.0/24")
    assert "your own SSH connection" in refused.err


def test_an_accent_is_shown_in_a_locale_that_has_none(decisions, list_file, tmp_path):
    decisions("import", list_file(f"{ME} ; caf\u00e9 wifi"))
    command = [sys.executable, "-m", "inline", "decisions", "list", "--rules", tmp_path / "rules.toml"]
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert rb"caf\xe9 wifi" in subprocess.run(command, env=plain, capture_output=True, check=True).stdout


def test_an_error_cannot_drive_the_terminal(decisions, list_file):
    ran = decisions("import", list_file("203.0.113.7 \x1b[2J"))
    assert r"\x1b" in ran.err and "\x1b" not in ran.err + ran.out


def test_an_allow_for_a_protected_server_says_that_it_stays_protected(decisions, list_file):
    for words in (["add", "198.51.100.53"], ["import", list_file("198.51.100.54")]):
        assert "traffic to it is still limited" in decisions(*words, "--type", "allow").err
    assert "still limited" not in decisions("add", "198.51.0.0/16", "--type", "allow").err


def test_a_store_of_no_bytes_has_lost_its_decisions(decisions, tmp_path):
    decisions("add", ME)
    next(tmp_path.rglob("decisions.db")).write_bytes(b"")
    assert "is damaged (it is empty)" in decisions("list").err
    assert "damaged" not in decisions("add", ME).err


def test_one_address_for_too_many_sites_is_refused(decisions, listed, list_file, monkeypatch):
    monkeypatch.setattr(editor, "MOST_SITES", 2)
    ran = decisions("import", list_file("ip,site\n" + "".join(f"{ME},s{n}.example.org\n" for n in range(3))))
    assert (ran.code, listed()) == (2, []) and "over 2 sites" in ran.err
