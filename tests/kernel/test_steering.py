import re
from collections import Counter
from ipaddress import ip_address, ip_network
from random import Random

import pytest

from inline.kernel.firewall.chains import FAMILIES
from inline.kernel.firewall.steering import queue_numbers, queue_rules, steering_length
from inline.kernel.nflog import GROUP
from inline.lab.link import addresses
from inline.lab.stamp import address_in, udp
from inline.rules import Rules


def queue_taken(specs, packet):
    """What the kernel does with these rules."""
    for spec in specs:
        if found := re.match(r"-([sd]) (\S+)/(\S+) -j", spec):
            address, mask = int(ip_address(found[2])), int(ip_address(found[3]))
            if int.from_bytes(addresses(packet)[found[1] == "d"]) & mask != address:
                continue
        return int(re.search(r"--queue-num (\d+)", spec)[1])
    raise AssertionError("no rule took the packet")


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.tool)
def test_for_any_number_of_workers_and_any_length_a_prefix_has_one_queue(family):
    random = Random(family.version)
    everything, width = ("0.0.0.0/0", 32) if family.version == 4 else ("::/0", 128)
    for workers in range(1, 33):
        for length in (1, 2, width, *random.sample(range(3, width), 2)):
            rules = Rules.model_validate(
                {"gateway": {"workers": workers}, "dns": {f"ipv{family.version}_prefix_length": length}}
            )
            towards, back = (list(queue_rules(rules, family, "dns", side)) for side in ("src", "dst"))
            prefix = str(ip_network((address_in(everything, random), length), strict=False))
            queues = set()
            for _ in range(5):
                client, server = (address_in(prefix, random), 4000), (address_in(everything, random), 53)
                queues |= {queue_taken(towards, udp(client, server, b""))}
                queues |= {queue_taken(back, udp(server, client, b""))}
            assert len(queues) == 1
            assert queues <= set(queue_numbers(rules)["dns"])


@pytest.mark.parametrize("form", ["64:ff9b::{}", "64:ff9b:1:7::{}", "2001:db8:64::{}"])
def test_a_translated_client_goes_to_the_worker_of_its_ipv4_address(form):
    gateway = {"workers": 3, "nat64_prefixes": ["64:ff9b::/96", "2001:db8:64::/96"]}
    rules = Rules.model_validate({"gateway": gateway, "dns": {}})
    ipv4, ipv6 = (list(queue_rules(rules, family, "dns", "src")) for family in FAMILIES)
    clients = [f"198.18.{number}.{255 - number}" for number in range(32)]
    plain = [queue_taken(ipv4, udp((each, 1), ("198.51.100.1", 53), b"")) for each in clients]
    assert [queue_taken(ipv6, udp((form.format(each), 1), ("::1", 53), b"")) for each in clients] == plain
    assert len(set(plain)) == 3


@pytest.mark.parametrize("workers", range(1, 33))
def test_neighbouring_prefixes_are_spread_evenly_by_few_rules(workers):
    rules = Rules.model_validate({"gateway": {"workers": workers}, "dns": {}})
    specs = list(queue_rules(rules, FAMILIES[0], "dns", "src"))
    packets = (udp((f"198.18.{number}.1", 1), ("198.51.100.1", 53), b"") for number in range(256))
    shares = Counter(queue_taken(specs, packet) for packet in packets)
    assert len(shares) == workers and min(shares.values()) >= 0.8 * max(shares.values())
    assert len(specs) <= 3 * workers


def test_tcp_is_steered_by_its_own_prefix():
    rules = Rules.model_validate({"dns": {"ipv4_prefix_length": 8}, "tcp": {"ipv4_prefix_length": 20}})
    assert [steering_length(rules, family, "tcp") for family in FAMILIES] == [20, 56]


def test_a_table_that_is_off_has_no_queue():
    rules = Rules.model_validate({"gateway": {"workers": 2}, "tcp": {}})
    assert queue_numbers(rules) == {"dns": [], "tcp": [5400, 5401], "floods": []}


def test_the_flood_guard_has_one_worker_and_its_number_is_the_log_group():
    rules = Rules.model_validate({"gateway": {"workers": 4}, "floods": {}})
    assert queue_numbers(rules)["floods"] == [GROUP]
