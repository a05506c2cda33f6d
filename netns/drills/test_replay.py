"""Replay of what a real tcpdump records on a gateway, and of what Wireshark's tools make of that."""

import pytest

from inline.capture.merge import Captures
from inline.lab import plan
from inline.lab.link import send
from inline.lab.stamp import udp
from inline.replay.outputs import Outputs
from inline.replay.run import replay
from inline.rules import parse_rules
from tests.packets import reply
from tests.replay.files import read_frames

COPIES = 40
VICTIMS = ("198.19.0.9", "2001:db8:8000::9")
# Limited responses are debited too, so only the first of each family passes, however slow the machine.
RULES = parse_rules("[dns]\nresponses_per_second = 1\nslip = 0")


def flood():
    """For each family, one response repeated byte for byte."""
    answer = reply().to_wire()
    pairs = zip(plan.SERVER, VICTIMS, strict=True)
    return [udp((server, 53), (victim, 40000), answer) for server, victim in pairs] * COPIES


def record(lab, name, frames, *options):
    path = lab.folder / name
    limits = ["-s", "512", "-c", str(frames), "--immediate-mode"]
    process = lab.gateway.start("tcpdump", "-Z", "root", *limits, "-w", str(path), *options, "udp")
    process.wait_until(lambda: "listening on" in process.log, "tcpdump to listen")
    return path, process


def finish(*recordings):
    for _, process in recordings:
        assert process.wait(30) == 0
    return [path for path, _ in recordings]


@pytest.mark.parametrize("link", ["LINUX_SLL", "LINUX_SLL2"])
def test_a_flood_recorded_on_every_interface_is_judged_as_on_one(lab, link):
    packets = flood()
    everywhere = record(lab, "any.pcap", 2 * len(packets), "-i", "any", "-y", link)
    one_wire = record(lab, "lan.pcap", len(packets), "-i", "lan")
    send(lab.server, packets)
    twice, once = (replay([path], RULES) for path in finish(everywhere, one_wire))
    assert (twice.duplicates, once.duplicates) == (len(packets), 0)
    assert twice.verdicts["drop"] == once.verdicts["drop"] == len(packets) - 2


def test_wiresharks_tools_read_what_replay_writes_and_replay_reads_theirs(lab):
    packets = flood()
    recording = record(lab, "lan.pcap", len(packets), "-i", "lan")
    send(lab.server, packets)
    [path] = finish(recording)
    (parts := lab.folder / "parts").mkdir()
    lab.gateway.run("editcap", "-F", "pcapng", "-c", "7", str(path), str(parts / "part.pcapng"))
    captures = Captures([parts])
    assert [(f.time, f.raw()) for f in read_frames(captures)] == [
        (f.time, f.raw()) for f in read_frames([path])
    ]

    accepted = lab.folder / "accepted.pcapng"
    replay(
        [parts], parse_rules("[dns]\nresponses_per_second = 1\nslip = 1"), outputs=Outputs(accepted=accepted)
    )
    fields = ["-T", "fields", "-e", "dns.flags.truncated", "-e", "udp.checksum.status"]
    shown = lab.gateway.run("tshark", "-n", "-o", "udp.check_checksum:TRUE", "-r", str(accepted), *fields)
    assert shown.stdout.replace("False", "0").replace("True", "1").splitlines() == ["0\t1"] * 2 + ["1\t1"] * (
        len(packets) - 2
    )
