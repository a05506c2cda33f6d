"""Rotated files, overlapping files and clocks that misbehave."""

import gzip
import random

import pytest

from inline.capture.frame import Frame
from inline.capture.merge import MAX_OVERLAPPING, Captures
from inline.capture.order import TimeOrder
from inline.errors import BadInputError
from tests.replay.files import ANSWER, BURST, EPOCH, ETHERNET, Replayed, ethernet, pcap, save, spaced
from tests.script import ms, sec

RECORDS = spaced([ANSWER] * 6)


def clock(*batches):
    """The (recorded, judged) times in the order of judging."""
    order = TimeOrder()
    pushed = [order.push([Frame(b"", 0, 0, 0, time, 1) for time in batch]) for batch in (*batches, [])]
    return [(frame.time, frame.now) for ready in pushed for frame in ready]


def test_rotated_files_are_one_capture_in_any_order(tmp_path):
    parts = [pcap(RECORDS[4:]), gzip.compress(pcap(RECORDS[:1])), pcap(RECORDS[1:4])]
    result = Replayed(tmp_path, *parts)
    assert (result.verdicts, result.warnings) == (BURST, "")


def test_a_folder_of_more_files_than_can_be_open_at_once(tmp_path):
    (folder := tmp_path / "day").mkdir()
    save(folder, "not a capture", "README")
    for number in range(1100):
        save(folder, pcap([(sec(number), ANSWER)]), f"dns.pcap{number}")
    result = Replayed(tmp_path, folder)
    assert (result.verdicts, result.warnings) == (["accept"] * 1100, "")


def test_an_empty_or_cut_file_among_many_costs_only_itself(tmp_path):
    result = Replayed(tmp_path, pcap(RECORDS[:3]) + b"cut", b"", pcap([]), pcap(RECORDS[3:]))
    assert result.verdicts == BURST
    assert "1.pcap is empty" in result.warnings
    assert "0.pcap could not be read past its frame 3" in result.warnings


def test_overlapping_files_are_merged_by_time(tmp_path):
    one, other = spaced([ANSWER] * 4, 1000), spaced([ethernet(ANSWER)] * 4, 1000, start=ms(500))
    result = Replayed(tmp_path, pcap(other, ETHERNET), pcap(one))
    assert result.verdicts == ["accept"] * 8
    assert result.summary.end - result.summary.start == ms(3500)
    assert "overlap in time" in result.warnings
    assert "order" not in result.warnings


def test_too_many_overlapping_files_are_refused(tmp_path):
    files = [pcap([(ms(number), ANSWER), (sec(9), ANSWER)]) for number in range(MAX_OVERLAPPING + 1)]
    with pytest.raises(BadInputError, match="more than the limit of 256 files overlap"):
        Replayed(tmp_path, *files)


def test_a_file_given_twice_is_refused(tmp_path):
    path = save(tmp_path, pcap(RECORDS))
    with pytest.raises(BadInputError, match="given twice"):
        Captures([path, tmp_path / "." / path.name])


def test_shuffled_frames_get_the_verdicts_of_their_times_in_the_order_of_the_file(tmp_path):
    records = spaced([ANSWER] * 6) + spaced([ANSWER] * 20, 1000, start=sec(30))
    pairs = list(zip(records, BURST + ["accept"] * 20, strict=True))
    random.Random(5).shuffle(pairs)
    result = Replayed(tmp_path, pcap([record for record, _ in pairs]))
    assert result.verdicts == [verdict for _, verdict in pairs]
    assert "out of time order" in result.warnings


def test_frames_are_sorted_across_the_edge_of_a_batch():
    assert clock([1, 4], [2, 3, 6], [5, 7]) == [(time, time) for time in range(1, 8)]


def test_a_frame_that_is_a_little_too_late_does_not_turn_the_clock_back():
    assert clock([ms(100)], [ms(200)], [ms(50)])[1] == (ms(50), ms(100))


def test_after_a_step_back_frames_keep_their_pace_and_their_place_in_the_second():
    before, after = [[sec(3600.2)], [sec(3600.7)]], [[sec(0.1), sec(1.1), sec(2.1)]]
    judged = clock(*before, *after, [sec(3.1)])
    assert [now for _, now in judged] == sorted(now for _, now in judged)
    assert [now for time, now in judged if time < sec(3)] == [sec(3601.1), sec(3602.1), sec(3603.1)]
    assert all(now % sec(1) == time % sec(1) for time, now in judged)


def test_one_wild_timestamp_does_not_crowd_a_polite_client_into_one_second(tmp_path):
    records = spaced([ANSWER + bytes(60_000)] * 150, 1000)  # large, so that there are several batches
    records[10] = (EPOCH, ANSWER)
    result = Replayed(tmp_path, pcap(records))
    assert set(result.verdicts) == {"accept"}
    assert "its clock went back by over a second 1 time" in result.warnings
