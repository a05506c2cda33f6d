import shutil
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_network
from types import SimpleNamespace

import pytest

from inline.attacks.record import Attack, Vector
from inline.daemon.evidence import Evidence, part_of
from inline.errors import InlineError
from inline.rules import parse_rules
from inline.units import MEBIBYTE
from tests.packets import CLIENT, SERVER, datagram, query, response, segment
from tests.replay.files import read_frames
from tests.script import sec

NOON = sec(1_767_268_800)
ATTACK = "syn_flood-[2001:db8::1]:80"


def evidence(folder, keys=""):
    return Evidence(parse_rules(f'[gateway]\nstate_dir = "{folder}"\n[evidence]\n{keys}'))


def large_sample(second):
    return [(NOON + sec(second), response().ljust(1000, b"\0"), 1000)] * 2000


def test_replay_reads_the_sample_back_and_nobody_else_can(tmp_path):
    sample = [(NOON + 1, response(), len(response())), (NOON + 2, segment("S"), 1500)]
    path = evidence(tmp_path).save(ATTACK, sample)
    assert path == tmp_path / "evidence/20260101T120000.000000Z-syn_flood-2001-db8-1-80.pcap"
    assert [(frame.time, frame.ip(), frame.size) for frame in read_frames([path])] == sample
    assert path.stat().st_mode & 0o777 == 0o600


def test_the_oldest_make_room_and_other_files_are_left_alone(tmp_path):
    store = evidence(tmp_path, "quota_mib = 1")
    kept = store.save(ATTACK, large_sample(0)).rename(store.folder / "for-the-police.pcap")
    paths = [store.save(ATTACK, large_sample(second)) for second in range(1, 10)]
    assert set(store.folder.iterdir()) == {kept, *paths[-4:]}
    assert len(list(read_frames([paths[-1]]))) == 257  # a quarter of the quota, in whole packets


def test_the_quota_holds_when_attacks_start_together(tmp_path):
    store = evidence(tmp_path, "quota_mib = 1")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda second: store.save(ATTACK, large_sample(second)), range(24)))
    assert MEBIBYTE // 2 < sum(path.stat().st_size for path in store.folder.iterdir()) <= MEBIBYTE


def test_a_target_cannot_choose_the_path(tmp_path):
    path = evidence(tmp_path).save("../../\n" + "x" * 300, large_sample(0))
    assert path.parent == tmp_path / "evidence" and path.name.isprintable()


def test_nothing_is_written_when_it_is_off_or_there_is_no_packet(tmp_path):
    assert evidence(tmp_path, "packets = 0").save(ATTACK, large_sample(0)) is None
    assert evidence(tmp_path).save(ATTACK, []) is None
    assert list(tmp_path.iterdir()) == []


def test_a_nearly_full_disk_is_left_to_the_database(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=MEBIBYTE))
    with pytest.raises(InlineError, match="evidence not saved: under 64 MiB"):
        evidence(tmp_path).save(ATTACK, large_sample(0))


def test_a_folder_that_cannot_be_made_is_one_clear_line(tmp_path):
    (tmp_path / "evidence").touch()
    with pytest.raises(InlineError, match="evidence not saved: File exists"):
        evidence(tmp_path).save(ATTACK, large_sample(0))


NTP, SYSLOG = (datagram(CLIENT, SERVER, b"x" * 40, *ports) for ports in ((123, 4000), (4000, 514)))
GAME = datagram(CLIENT, SERVER, b"x" * 40, 4000, 27015)
IN_ZONE, OTHER_ZONE = query("X.Example.test"), query("www.anexample.test")
SYN, OTHER_PORT = segment("S", dport=80), segment("S", dport=22)
OTHER_SERVER = datagram(CLIENT, "198.51.100.99", b"x" * 40, 123, 4000)
COPIES = [NTP, SYSLOG, GAME, IN_ZONE, OTHER_ZONE, SYN, OTHER_PORT, OTHER_SERVER]
GAME_FILTER = {"to": SERVER, "protocol": "udp", "ports": [27015], "limit": 100, "origin": "automatic"}


@pytest.mark.parametrize(
    ("target", "protocol", "name", "filters", "is_unsolicited", "kept"),
    [
        ("example.test", "udp", "NXDOMAIN surge", [], False, [IN_ZONE]),
        (f"{SERVER}:80", "tcp", "SYN flood", [], False, [SYN]),
        (SERVER, "tcp", "SYN flood", [], False, [SYN, OTHER_PORT]),
        (SERVER, "udp", "NTP reflection", [], True, [NTP]),
        (SERVER, "udp", "UDP flood", [], True, [SYSLOG, GAME]),
        (SERVER, "udp", "UDP flood", [GAME_FILTER | {"reason": "", "in_force": True}], True, [GAME]),
    ],
)
def test_evidence_is_of_the_attack_alone(target, protocol, name, filters, is_unsolicited, kept):
    attack = Attack(
        "id", target, 0, 0, 0, vectors=[Vector("kind", target, protocol, name, 0, 0)], filters=filters
    )
    sample = part_of(attack, [(0, each) for each in COPIES], is_unsolicited=is_unsolicited)
    assert [each for _, each, _ in sample] == kept


def test_evidence_of_a_flood_from_allowed_addresses_holds_no_other_handshakes():
    flood = [segment("S", f"198.18.0.{host}", dport=80) for host in range(3)]
    honest = [segment(flags, client, dport=80) for client in ("198.19.0.1", CLIENT) for flags in "SSA"]
    vector = Vector("allowed_syn_flood", f"{SERVER}:80", "tcp", "SYN flood", 0, 0)
    copies = [(0, each) for each in (*honest, *flood, segment("A", "198.18.0.9", dport=80))]
    allowed = map(ip_network, ("198.18.0.0/24", "198.19.0.1", "2001:db8::/48"))
    attack = Attack("id", vector.target, 0, 0, 0, vectors=[vector])
    assert [each for _, each, _ in part_of(attack, copies, is_unsolicited=False, allowed=allowed)] == flood
