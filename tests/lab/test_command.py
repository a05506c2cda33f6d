"""`inline lab`, as far as it goes without root."""

import json

import pytest

from inline.lab.traffic.generate import generate
from pcaps import CASES
from tests.replay.files import inline, read_frames


def inline_lab(*words, **options):
    return inline("lab", *words, text=True, **options)


def test_generate_writes_what_its_options_describe(tmp_path):
    capture = tmp_path / "flood.pcap.gz"
    options = {"rate": 30, "seconds": 2, "seed": 4, "prefixes": 3, "mix": 10, "calm": 1}
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    done = inline_lab("generate", "wildcard", capture, "--family", 6, "--json", *words)
    packets = list(generate("wildcard", versions=(6,), **options))
    assert json.loads(done.stdout)["frames"] == len(packets)
    assert [(frame.time, frame.ip()) for frame in read_frames([capture])] == packets


def test_a_refused_option_leaves_an_existing_file_alone(tmp_path):
    capture = tmp_path / "kept.pcap"
    capture.write_text("kept")
    done = inline_lab("generate", "syn", capture, "--rate", -1)
    assert (done.returncode, capture.read_text()) == (2, "kept")


@pytest.mark.parametrize(
    ("words", "rules", "complaint"),
    [
        (["replay", "capture.pcap"], 'gateway.servers = ["10.0.0.0/8"]', "to or from gateway.servers"),
        (["replay", "capture.pcap", "--verdicts", "./capture.pcap"], "", "is also an input"),
        (["demo", "day"], "", "`day` is not an attack"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, words, rules, complaint):
    (tmp_path / "capture.pcap").write_bytes(CASES[0].capture.read_bytes())
    words = [tmp_path / word if word.endswith(".pcap") else word for word in words]
    done = inline_lab(*words, "--rules", "/dev/stdin", input=rules)
    [line] = done.stderr.splitlines()
    assert (done.returncode, complaint in line) == (2, True), line
