"""The user's file survives tuning, however it is laid out."""

import codecs
import json
import os
import subprocess

import pytest

from inline.rules import load_rules
from tests.packets import response
from tests.replay.files import TOP, command, inline, save
from tests.tune.traffic import Tuned, capture, steady

MINE = """#:schema ./rules.schema.json
# Gateway in rack 4.
report_only = true

[dns]
  # Raised after the outage.
  responses-per-second = 5  # ask the NOC first
  errors_per_second = 0
  window = "30s"

# The web servers.
[tcp]
max_half_open = 256

[[dns.zone]]
names = ["example.org"]  # ours
slip = 1

[decisions]
allow = [
  "203.0.113.9",  # monitoring
]
"""


@pytest.fixture
def path(tmp_path):
    return capture(tmp_path, steady(response(), 10, 2))


def test_settings_comments_and_their_order_are_kept(path):
    tuned = Tuned(path, MINE)
    lines = iter(tuned.text.splitlines())
    for line in MINE.replace("second = 5", "second = 30").splitlines():
        assert line in lines, line  # which also consumes the lines before it
    assert tuned.text.startswith("#:schema") and "\n# The web servers.\n[tcp]\n" in tuned.text
    dns = tuned.rules.dns
    assert (dns.errors_per_second, dns.nodata_per_second, tuned.rules.tcp.max_half_open) == (0, 20, 256)


@pytest.mark.parametrize(
    "original", ["", MINE, (TOP / "rules.toml").read_text()], ids=["new", "mine", "shipped"]
)
def test_tuning_a_tuned_file_changes_nothing(path, original):
    once = Tuned(path, original).text
    assert Tuned(path, once).text == once


@pytest.mark.parametrize(
    "original",
    [
        "dns = { slip = 1, responses_per_second = 5 }",
        "dns.slip = 1\nreport_only = true\ndns.responses_per_second = 5\n[decisions]",
        "dns.slip = 1\ngateway.workers = 2",
        "[dns]\nslip = 1",
        '["dns"]\n"responses_per_second" = 5\nslip = 1\noffload = false',
        '[dns]\nslip = 1\nzone = [{ names = ["a.test"], responses_per_second = 9 }]',
        '[[dns.zone]]\nnames = ["a.test"]\n[dns]\nslip = 1',
        '[[dns.zone]]\nnames = ["a.test"]\nslip = 1',
    ],
)
def test_any_layout_can_be_tuned(path, original):
    tuned = Tuned(path, original)
    dns = tuned.rules.dns
    assert dns.responses_per_second == 30 and 1 in [table.slip for table in (dns, *dns.zone)]
    assert "Peak 10 a second" in tuned.text


def test_a_name_from_a_packet_cannot_add_a_key_or_drive_the_terminal(tmp_path):
    name = r"x\010report_only\061true\027[2J.example.test"
    tuned = Tuned(capture(tmp_path, steady(response(name), 700)))
    assert tuned.json["left_out"] and r"x\010report_only" in tuned.text
    assert not tuned.rules.report_only and "\x1b" not in tuned.text + tuned.warnings


def test_the_command_prints_rules_and_says_the_rest_on_standard_error(path):
    rules = save(path.parent, "# Zoë's gateway", "r.toml")
    done = inline(
        "tune", path, "--rules", rules, encoding="utf-8", env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert "# Zoë's gateway" in done.stdout
    assert done.returncode == 0 and "the ordinary traffic loses nothing" in done.stderr
    assert load_rules(save(path.parent, done.stdout, "out.toml")).dns.responses_per_second == 30


def test_a_windows_file_is_rewritten_in_place_with_its_mode(path):
    rules = save(path.parent, codecs.BOM_UTF16_LE + MINE.replace("\n", "\r\n").encode("utf-16-le"), "r.toml")
    rules.chmod(0o640)
    done = inline("tune", path, "--rules", rules, "--output", rules, "--json")
    assert json.loads(done.stdout)["rules"] == rules.read_text()
    assert "# ask the NOC first" in rules.read_text() and rules.stat().st_mode & 0o777 == 0o640


def test_rules_that_are_already_at_the_output_are_tuned_and_not_wiped(path):
    rules = save(path.parent, MINE, "r.toml")
    before = load_rules(rules)
    assert inline("tune", path, "--output", rules).returncode == 0
    after = load_rules(rules)
    assert after.report_only and after.decisions == before.decisions
    assert after.dns.responses_per_second == 30
    assert load_rules(rules.with_name("r.toml.~1~")) == before


def test_tables_that_tuning_adds_only_report_if_all_the_others_do(path):
    rules = save(path.parent, "[dns]\nreport_only = true", "r.toml")
    assert inline("tune", path, "--output", rules).returncode == 0
    after = load_rules(rules)
    assert after.floods.report_only and after.dns.report_only


def test_a_redirection_onto_the_rules_is_explained(path):
    rules = save(path.parent, MINE, "r.toml")
    with rules.open("a") as stream:
        done = subprocess.run(
            command("tune", path, "--rules", rules), stdout=stream, stderr=subprocess.PIPE, cwd=TOP
        )
    assert (done.returncode, rules.read_text()) == (2, MINE) and b"use --output" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-"], "needs a file, not a pipe"),
        (["--attack", "absent.pcap"], "absent.pcap: cannot be read"),
        (["--server", "rack4"], "--server rack4: must be an address"),
        (["--headroom", "nan"], "--headroom must be from 1"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_the_output_alone(path, arguments, cause):
    rules = save(path.parent, MINE, "r.toml")
    done = inline("tune", path, *arguments, "-o", rules, text=True)
    assert (done.returncode, rules.read_text()) == (2, MINE) and cause in done.stderr
