"""The commands, run as a user runs them."""

import gzip
import json
import signal
import subprocess

import pytest

from inline.capture.merge import Captures
from inline.capture.writer import OutputFile, check_outputs
from inline.cli._progress import Progress
from inline.errors import BadInputError, InlineError
from inline.replay.logs import join_logs
from tests.replay.files import ANSWER, LIMIT, SMALL, TOP, command, inline, pcap, save, spaced

SIX = pcap(spaced([ANSWER] * 6))


@pytest.fixture
def rules(tmp_path):
    return save(tmp_path, LIMIT, "rules.toml")


def test_a_cut_off_gzip_on_standard_input_gives_json_and_a_warning(rules):
    done = inline("replay", "-", "--rules", rules, "--json", input=gzip.compress(SIX + b"cut"))
    assert done.returncode == 0
    assert json.loads(done.stdout)["verdicts"] == {"accept": 2, "slip": 2, "drop": 2}
    assert done.stderr.startswith(b"warning: standard input could not be read past its frame 6")


def test_the_table_the_comparison_and_the_page(tmp_path, rules):
    other = save(tmp_path, f"[dns]\n{SMALL}responses_per_second = 5", "other.toml")
    page = tmp_path / "report.html"
    done = inline(
        "replay", save(tmp_path, SIX), "--rules", rules, "--against", other, "--html", page, text=True
    )
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert (done.returncode, done.stderr) == (0, "")
    assert "dns_response_rate 2 2 dns.responses_per_second" in rows
    assert "192.0.2.7 4 2 slip -> accept, 1 drop -> accept, 1 drop -> slip dns_response_rate" in rows
    assert "www.example.test" in page.read_text()


def test_a_capture_on_standard_output_has_it_to_itself(tmp_path, rules):
    done = inline("replay", save(tmp_path, SIX), "--rules", rules, "--dropped", "-")
    assert done.stdout == pcap(spaced([ANSWER] * 6)[3::2])
    assert b"Verdict" in done.stderr


def test_a_bad_input_leaves_existing_outputs_alone(tmp_path, rules):
    kept = save(tmp_path, "yesterday", "verdicts.jsonl")
    done = inline(
        "replay", save(tmp_path, SIX), "missing.pcap", "--rules", rules, "--verdicts", kept, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "error: missing.pcap: cannot be read: No such file or directory\n"
    assert kept.read_text() == "yesterday"


def test_an_interrupt_keeps_the_results_so_far(tmp_path, rules):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command("replay", "-", "--rules", rules, "--json"), cwd=TOP, **pipes) as process:
        # This is far more than a pipe holds, so the replay is under way when the write returns.
        process.stdin.write(pcap(spaced([ANSWER + bytes(60_000)] * 100)))
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert json.loads(output)["frames"] >= 70
    assert b"interrupted" in errors


def test_text_is_replayed_as_an_access_log(tmp_path):
    rule = "[[http.rule]]\nname = 'probe'\nregex = 'wp-login'\nhits_per_interval = 1\ndecision = 'block'"
    log = b"1700000000.000 192.0.2.7 GET example.test GET /wp-login HTTP/1.1 curl | 200\n" * 3
    done = inline("replay", "-", "--rules", save(tmp_path, rule), "--json", input=gzip.compress(log))
    assert [decision["address"] for decision in json.loads(done.stdout)["decisions"]] == ["192.0.2.7"]


def test_explain(tmp_path, rules):
    done = inline("explain", save(tmp_path, SIX), 4, "--rules", rules, "--json")
    result = json.loads(done.stdout)
    assert (result["frame"], result["verdict"], result["rule"]) == (4, "drop", "dns.responses_per_second")
    assert done.stderr == b""


def test_outputs_that_would_destroy_a_file_or_fail_are_refused(tmp_path):
    capture = save(tmp_path, SIX)
    (link := tmp_path / "link.pcap").symlink_to(capture)
    for outputs, cause in [
        ([link], "is also an input"),
        ([tmp_path / "out", tmp_path / "out"], "is also another output"),
        ([tmp_path], "it is a folder"),
        ([tmp_path / "nowhere" / "out"], "there is no folder"),
    ]:
        with pytest.raises(BadInputError, match=cause):
            check_outputs(outputs, [capture])


def test_a_full_disk_is_named(tmp_path):
    (full := tmp_path / "out").symlink_to("/dev/full")
    with pytest.raises(InlineError, match="out: cannot be written: No space left"), OutputFile(full) as file:
        file.append(b"x")


def test_rotated_logs_are_joined_oldest_first(tmp_path):
    logs = [
        save(tmp_path, "new\n", "access.log"),
        save(tmp_path, "unfinished", "access.log.1"),
        save(tmp_path, gzip.compress(b"old\n"), "access.log.10.gz"),
    ]
    assert join_logs(logs, []).read() == b"old\nunfinished\nnew\n"


def test_progress_is_silent_at_first_and_ever_rarer_in_a_log(tmp_path, capsys):
    captures = Captures([save(tmp_path, SIX)])
    captures.batch()
    progress = Progress(iter(range(100)).__next__)
    for _ in range(20):
        progress(captures)
    assert capsys.readouterr().err.splitlines() == [f"100%: 6 frames read in {s}s" for s in (2, 6, 14)]
