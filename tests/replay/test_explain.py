import pytest
from scapy.layers.inet import IP, fragment

from inline.capture.merge import Captures
from inline.errors import BadInputError
from inline.replay.explain import explain
from tests.packets import response, segment
from tests.replay.files import ANSWER, BURST, LIMIT, TRACK, pcap, save, spaced
from tests.script import rules_of


def explained(folder, frames, number, rules=LIMIT, **options):
    return explain(Captures([save(folder, pcap(spaced(frames), **options))]), number, rules_of(rules))


def test_each_frame_gets_the_verdict_that_replay_gives_it(tmp_path):
    frames = [ANSWER + bytes(900_000)] * 6  # large, so that they fall in several batches
    verdicts = [explained(tmp_path, frames, n, snap=10**6).to_json()["verdict"] for n in range(1, 7)]
    assert verdicts == BURST


def test_a_response_shows_its_dissection_account_and_rule(tmp_path):
    explanation = explained(tmp_path, [ANSWER] * 6, 3)
    assert "###[ DNS ]###" in explanation.dissection
    assert "192.0.2.0/24" in " ".join(explanation.steps)
    assert "Verdict: slip (dns_response_rate)" in explanation.render()
    assert "Rule: dns.responses_per_second" in explanation.render()


def test_a_segment_shows_its_connection(tmp_path):
    assert "192.0.2.7" in " ".join(explained(tmp_path, [segment("S")], 1, TRACK).steps)


def test_a_later_fragment_is_explained_by_its_datagram(tmp_path):
    frames = [ANSWER] * 3 + [bytes(piece) for piece in fragment(IP(ANSWER), 32)]
    explanation = explained(tmp_path, frames, 5)
    assert explanation.steps[0].endswith("judged whole, at frame 4")
    assert "###[ DNS ]###" in explanation.dissection
    assert explanation.to_json()["verdict"] == "drop"


def test_a_frame_that_is_not_judged_says_why(tmp_path):
    assert explained(tmp_path, [ANSWER], 1, link=127).steps == ["not judged: its link type is not supported"]


def test_names_stay_text(tmp_path):
    text = explained(tmp_path, [response(r"\027[2J\155\013.test")] * 3, 3).render()
    assert "[2J" in text
    assert all(line.isprintable() for line in text.split("\n"))


def test_a_frame_past_the_end(tmp_path):
    with pytest.raises(BadInputError, match="there is no frame 7: the capture has 6 frames"):
        explained(tmp_path, [ANSWER] * 6, 7)
