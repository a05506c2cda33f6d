"""No command loses a file that it writes over, or shows a secret to more people than could read it."""

import os
import subprocess

import pytest

from inline.attacks.store import AttackStore, stored_form
from inline.cli._outputs import write_output
from tests.attacks.samples import attack
from tests.replay.files import TOP, command, inline

PRECIOUS = "a whole day's work"
BANJAX = "hmac_secret: c0ffee\n"
CAPTURE = TOP / "pcaps/reflection/capture.pcap"


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize(
    "words",
    [
        "lab generate day OUT --seconds 1",
        f"replay {CAPTURE} --rules RULES --verdicts OUT",
        f"replay {CAPTURE} --rules RULES --html OUT",
        f"tune {CAPTURE} --rules RULES --output OUT",
        "import BANJAX --output OUT",
        "attacks show 2026 --rules RULES --html OUT",
    ],
    ids=lambda words: " ".join(words.split()[:: len(words.split()) - 2]),
)
def test_what_an_output_held_is_kept(tmp_path, words):
    texts = {"OUT": PRECIOUS, "RULES": f'gateway.state_dir = "{tmp_path}"', "BANJAX": BANJAX}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    AttackStore(tmp_path).write([stored_form(attack())])
    done = inline(*(tmp_path / word if word in texts else word for word in words.split()), text=True)
    assert done.returncode == 0 and "what it held is in OUT.~1~" in done.stderr
    assert (tmp_path / "OUT.~1~").read_text() == PRECIOUS != (tmp_path / "OUT").read_text(errors="replace")


def test_a_second_run_loses_nothing_either_and_equal_copies_do_not_pile_up(tmp_path):
    for text in (PRECIOUS, "a report", "a report", "a report"):
        write_output(tmp_path / "out", text)
    copies = {path.name: (path.read_text(), mode(path)) for path in tmp_path.glob("out.*")}
    assert copies == {"out.~1~": (PRECIOUS, 0o600), "out.~2~": ("a report", 0o600)}


def test_the_first_copy_and_the_latest_nine_are_kept(tmp_path):
    for run in range(1, 16):
        write_output(tmp_path / "out", str(run))
    copies = {path.name: path.read_text() for path in tmp_path.glob("out.*")}
    assert copies == {f"out.~{run}~": str(run) for run in (1, *range(6, 15))}


@pytest.mark.parametrize("is_redirected", [False, True], ids=["--output", ">"])
@pytest.mark.parametrize(
    ("words", "text"),
    [(["import"], BANJAX), (["tune", CAPTURE, "--rules"], "http.secret = 'c0ffee'")],
    ids=["import", "tune"],
)
def test_secrets_are_no_more_readable_than_their_source(tmp_path, words, text, is_redirected):
    source, made = tmp_path / "source", tmp_path / "made.toml"
    source.write_text(text)
    source.chmod(0o600)
    with (made if is_redirected else tmp_path / "printed").open("w") as stream:
        os.fchmod(stream.fileno(), 0o644)
        options = [] if is_redirected else ["--output", made]
        subprocess.run(command(*words, source, *options), stdout=stream, cwd=TOP, umask=0o022, check=True)
    assert "c0ffee" in made.read_text() and mode(made) == 0o600


def test_rules_that_only_report_are_not_replaced_by_rules_that_drop(tmp_path):
    (source := tmp_path / "named.conf").write_text("rate-limit { responses-per-second 5; };")
    (rules := tmp_path / "rules.toml").write_text("report_only = true")
    done = inline("import", source, "--output", rules, text=True)
    assert (done.returncode, rules.read_text()) == (2, "report_only = true")
    assert "has report_only on" in done.stderr
