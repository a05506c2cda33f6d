"""The traffic of the benchmarks: each load is its rules, and a way to make the next packet."""

import itertools
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from inline.lab import plan
from inline.lab.stamp import address_in, tcp, udp
from inline.lab.traffic.generate import generate
from inline.rules import parse_rules
from tests.packets import reply, rrsig

BLANK = "xxxxxxxxxxxx"
SMALL = reply(f"{BLANK}.example.test").to_wire()
WITH_COOKIE = reply(f"{BLANK}.example.test", cookie=b"c" * 8 + BLANK.encode() + b"cccc").to_wire()
SIGNED = reply(
    f"{BLANK}.example.test",
    "TXT",
    answer=[*(f'@ TXT "{letter * 150}"' for letter in "abcdefg"), rrsig(3) + "A" * 128],
    edns=True,
).to_wire(max_size=1500)
DROPS = "[dns]\nresponses_per_second = 10\nbytes_per_second = 100000\nslip = 0\n"
SLIPS = DROPS.replace("slip = 0", "slip = 2")
# Time is squeezed in a benchmark, so ordinary traffic needs allowances that it cannot reach.
EVERYTHING = """
[dns]
responses_per_second = 1000000
bytes_per_second = 1000000000
all_per_second = 10000000
requests_per_second = 1000000
nxdomain_surge_per_second = 1000000
[tcp]
max_half_open = 60000
"""


class Load(NamedTuple):
    name: str
    target: float  # times the C yardstick
    toml: str
    packet: Callable[[Random], bytes]
    warm_up: int = 1000  # packets that the engine has seen before the first round
    decisions: int = 0

    @property
    def rules(self):
        return parse_rules(f"gateway.servers = {list(plan.SERVERS)}\n{self.toml}")


def response(client, wire=SMALL, version=4):
    return udp((plan.SERVER.of(version), 53), (client, 40000), wire)


def few_dozen(random):
    return response(f"198.19.{random.randrange(48)}.7")


def random_victim(random, wire=SMALL, version=4):
    network = "240.0.0.0/5" if version == 4 else plan.SILENT.v6
    name = random.randbytes(len(BLANK) // 2).hex().encode()
    return response(address_in(network, random), wire.replace(BLANK.encode(), name), version)


def half_slipping(random):
    return random_victim(random) if random.random() < 0.5 else few_dozen(random)


def syn(random):
    source = (address_in("240.0.0.0/5", random), random.randrange(1024, 65536))
    return tcp(source, (plan.SERVER.v4, 80), "S", random.getrandbits(32))


def ordinary():
    days = (generate("ordinary", seed=seed) for seed in range(1000))
    packets = itertools.chain.from_iterable(days)
    return lambda _: next(packets)[1]


FULL_TABLE = 120_000
LOADS = (
    Load("one victim", 1.5, DROPS, lambda _: response("198.19.0.7")),
    Load("48 victims", 1.5, DROPS, few_dozen),
    Load("one victim, slip = 2", 0.8, SLIPS, lambda _: response("198.19.0.7")),
    Load("random victims and names", 0.8, DROPS, random_victim, FULL_TABLE),
    Load("the same, with slips", 0.8, SLIPS, half_slipping, FULL_TABLE),
    Load("the same, with cookies", 0.8, DROPS, lambda random: random_victim(random, WITH_COOKIE), FULL_TABLE),
    Load("the same, IPv6", 0.8, DROPS, lambda random: random_victim(random, version=6), FULL_TABLE),
    Load("1,400-byte signed answers", 0.8, SLIPS, lambda _: response("198.19.0.7", SIGNED)),
    Load("SYN flood", 1.2, "[tcp]", syn, FULL_TABLE),
    Load("ordinary, 100,000 decisions", 0.8, EVERYTHING, ordinary(), decisions=100_000),
)
