"""Captures for tuning, and the whole way from them to a parsed rules file."""

import heapq
from functools import cache

from inline.lab.traffic.generate import EPOCH as GENERATED_EPOCH
from inline.lab.traffic.generate import generate
from inline.rules import parse_rules
from inline.tune.document import write_rules
from inline.tune.render import to_json, warnings
from inline.tune.tuner import Options, tune
from tests.replay.files import pcap, save
from tests.script import sec

# Full-sized tables take longer to make than these captures take to read.
SMALL_TCP = "[tcp]\nmax_table_size = 16384\nsyn_retry_table_size = 16384\nknown_good_size = 1024\n"
SMALL_DNS = "[dns]\nmax_table_size = 16384\n"
SMALL = SMALL_DNS + SMALL_TCP


@cache
def generated(kind, start=0, **options):
    return [
        (time - GENERATED_EPOCH * 1000 + sec(start), packet) for time, packet in generate(kind, **options)
    ]


def steady(packet, rate, seconds=1, start=0):
    return [(sec(start) + sec(1) * number // rate, packet) for number in range(rate * seconds)]


def capture(folder, *streams, name="in.pcap"):
    return save(folder, pcap(heapq.merge(*streams)), name)


class Tuned:
    def __init__(self, path, original=SMALL_DNS, **options):
        self.tuning = tune([path], parse_rules(original), Options(**options))
        self.text = write_rules(self.tuning, original)
        self.rules = parse_rules(self.text)
        self.json = to_json(self.tuning, self.text)
        self.warnings = "\n".join(warnings(self.tuning))
        self.limits = {
            limit["key"]: limit for limit in self.json["limits"] if not (limit["zone"] or limit["host"])
        }
        self.values = {key: limit["value"] for key, limit in self.limits.items()}
