import json

from tests.replay.files import inline


def check(tmp_path, toml, *options):
    (tmp_path / "my.toml").write_text(toml)
    return inline("check", "--rules", tmp_path / "my.toml", *options, text=True)


def test_a_good_file_is_valid_and_its_warnings_go_to_standard_error(tmp_path):
    result = check(tmp_path, "[dns]\n[tcp]")
    assert result.returncode == 0
    assert result.stdout.endswith("my.toml is valid. On: dns, tcp.\n")
    assert "[dns] sets no limit" in result.stderr


def test_rules_that_protect_nothing_are_not_passed_in_silence(tmp_path):
    assert "gateway.servers is empty" in check(tmp_path, "gateway.servers = []").stderr
    assert check(tmp_path, "gateway.servers = ['198.51.100.53']").stderr == ""


def test_it_says_how_far_a_report_only_reaches(tmp_path):
    assert check(tmp_path, "[dns]\n[tcp]\nreport_only = true").stdout.endswith("\nReport-only: tcp.\n")
    host = "[[host]]\nname = 'acme'\naddresses = ['198.51.100.20']\nreport_only = true"
    assert check(tmp_path, host).stdout.endswith('\nReport-only: host "acme".\n')


def test_a_file_of_filters_alone_is_not_said_to_hold_only_decisions(tmp_path):
    result = check(tmp_path, '[[filter]]\nto = "198.51.100.53"\nprotocol = "icmp"')
    assert result.stdout.endswith("On: filter.\n"), result.stderr


def test_every_fault_gets_one_line_and_the_exit_code_is_2(tmp_path):
    result = check(tmp_path, "[dns]\nwindw = 1\nslip = 11", "--json")
    assert result.returncode == 2
    assert result.stderr.splitlines() == [f"error: {fault}" for fault in json.loads(result.stdout)["errors"]]
    assert len(result.stderr.splitlines()) == 2
