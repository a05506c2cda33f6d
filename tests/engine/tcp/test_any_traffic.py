"""Random conversations: whatever comes, the guard does not fail, and explaining changes no verdict."""

from random import Random

import pytest

from tests.engine.tcp.talk import Call, Gateway
from tests.script import ACCEPT, drop

FLAGS = ["S", "S", "S", "SA", "SA", "A", "A", "PA", "FA", "F", "R", "RA", "SF", "SR", ""]


@pytest.mark.parametrize("seed", range(8))
def test_random_packets_under_random_rules(seed):
    random = Random(seed)
    defences = ("syn_retry", "syn_challenge", "syn_proxy", "drop_entry", "drop_packet", "secure_tcp")
    keys = {name: random.randrange(4) for name in defences}
    keys |= {
        "max_table_size": 16,
        "max_half_open": 4,
        "strays_per_second": 3,
        "hold": 1,
        "spare_syns_per_second": 100,
    }
    keys |= {
        "connections_per_second": seed % 3,
        "connection_burst": 2,
        "max_open_per_client": seed // 4,
        "live": seed % 2 == 0,
    }
    plain, explained = Gateway(**keys), Gateway(**keys)
    for _ in range(2000):
        call = Call(
            f"192.0.2.{random.randrange(20)}", random.choice([1, 2]), server_port=random.choice([80, 443])
        )
        is_reply, flags = random.random() < 0.3, random.choice(FLAGS)
        offsets = (-1 if "S" in flags else random.choice([0, 0, 2**31]), random.choice([0, 0, 2**31]))
        packet = (call.to_client if is_reply else call.to_server)(flags, *offsets)
        pause = random.choice([0] * 50 + [0.3] * 5 + [8])
        plain.wait(pause)
        explained.wait(pause)
        verdict = plain.send(packet)
        assert explained.explain(plain.now, packet)[0] == verdict
        assert verdict in (ACCEPT, drop("tcp_abandoned")) or (
            verdict.startswith("drop(tcp_") and not is_reply
        )
    assert sum(plain.states().values()) <= 16
