"""With several workers, all of a client prefix meets one of them, so no limit is multiplied."""

from collections import Counter, defaultdict
from ipaddress import ip_address, ip_network
from random import Random

import pytest

from inline.kernel.firewall.install import queue_numbers
from inline.kernel.firewall.save_restore import queue_of
from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Link, addresses, send
from inline.lab.stamp import address_in, udp
from netns import forged
from netns.chains import Reader, install

ZONE = '[[dns.zone]]\nnames = ["example.test"]\n'


@pytest.mark.parametrize(
    ("workers", "lengths", "toml"),
    [
        (2, (24, 56), ""),
        (3, (24, 56), ZONE + "ipv4_prefix_length = 32\nipv6_prefix_length = 128"),
        (5, (22, 45), ZONE + "ipv4_prefix_length = 22\nipv6_prefix_length = 45"),
        (32, (32, 67), "ipv4_prefix_length = 32\nipv6_prefix_length = 67"),
    ],
)
def test_no_prefix_is_split_and_the_spread_is_even(lab, workers, lengths, toml):
    firewall = install(lab, f"gateway.workers = {workers}\n[dns]\nrequests_per_second = 5\n{toml}")
    random = Random(workers)
    for server, clients, length in zip(plan.SERVER, plan.SILENT, lengths, strict=True):
        subnets = ip_network(clients).subnets(new_prefix=length)
        prefixes = [prefix for prefix, _ in zip(subnets, range(64), strict=False)]
        ends = [(address_in(str(p), random), random.randrange(1024, 65536)) for p in prefixes * 3]
        with (
            lab.server.listen(server, 53, udp=True),
            Reader(lab.gateway, *queue_numbers(firewall.rules)["dns"]) as reader,
        ):
            send(lab.client, [udp(end, (server, 53), b"query") for end in ends])
            send(lab.server, [udp((server, 53), end, b"answer") for end in ends])
            wait_for(lambda: len(reader.packets) == 2 * len(ends), "every packet")  # noqa: B023

        queues_of = defaultdict(set)
        for queue, packets in reader.seen.items():
            for packet in packets:
                (client,) = set(addresses(packet)) - {ip_address(server).packed}
                queues_of[ip_network((client, length), strict=False)].add(queue)
        assert queues_of.keys() == set(prefixes)
        assert all(len(queues) == 1 for queues in queues_of.values())
        shares = [len(packets) for packets in reader.seen.values()]
        assert min(shares) >= 0.8 * max(shares)


def test_three_workers_let_each_prefix_have_its_limit_once(lab, run_inline):
    """With so long a window, a prefix that is far over its limit stays in debt however slow the machine."""
    inline = run_inline("gateway.workers = 3\n[dns]\nrequests_per_second = 2\nwindow = 600\noffload = false")
    prefixes = [f"198.19.{n}.0/24" for n in range(6)] + [f"2001:db8:8000:{n}00::/56" for n in range(6)]
    with lab.server.listen("::", 53, udp=True), Link(lab.server) as tap:
        for prefix in prefixes:
            server = plan.SERVER.of(ip_network(prefix).version)
            send(lab.client, forged.queries(200, "www.example.test", server=server, sources=prefix))
        wait_for(lambda: inline.metric("inline_verdicts_total") == 200 * len(prefixes), "every verdict")
        sources = [ip_address(addresses(packet)[0]) for packet in tap.take()]
    passed = [sum(source in ip_network(prefix) for source in sources) for prefix in prefixes]
    # A second that turns after a prefix's first or second query gives it one or two more.
    assert all(2 <= count <= 4 for count in passed)
    assert sorted(passed)[len(passed) // 2] == 2
    rules = inline.json("firewall", "show")["rules"]
    by_source = Counter()
    for rule in rules:
        if rule["chain"] == "INLINE-DNS-BY-SRC":
            by_source[rule["tool"], queue_of(rule["rule"])] += rule["packets"]
    assert len(by_source) == 6 and set(by_source.values()) <= {200, 400, 600}
