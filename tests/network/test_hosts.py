"""Customers behind one gateway, each with a `[[host]]` of its own."""

from ipaddress import ip_address

import pytest

from tests.network import udp
from tests.network.network import Load, Network
from tests.network.network import udp as datagram
from tests.script import rules_of

FLOODS = "[floods]\npackets_per_second = 300\nnetwork_packets_per_second = 600\n"
ACME, NEIGHBOUR = 20, 21


def hosts(keys, version=4, others=""):
    """Acme with these keys, and its neighbour."""
    server = Network(version=version).server
    return "".join(
        f"[[host]]\nname = '{name}'\naddresses = ['{ip_address(server(at))}']\n{own}\n"
        for name, at, own in (("acme", ACME, keys), ("neighbour", NEIGHBOUR, others))
    )


def reflect(network, name, numbers, load):
    """A reflection at these servers, whose packets are counted under this name."""
    random = network.random(name)

    def send():
        reflector = network.client(random.randrange(2**26)), 123
        to = network.server(random.choice(numbers)), random.randrange(1024, 65536)
        network.tried[name] += 1
        network.served[name] += network.passes(datagram(reflector, to, 440))

    network.keep_calling(load, send, is_honest=False)


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize(
    ("top", "acme", "others"),
    [("", "report_only = true", ""), ("report_only = true\n", "", "report_only = false")],
    ids=["one reports", "one enforces"],
)
def test_a_flood_passes_at_a_host_that_only_reports_and_is_stopped_at_its_neighbour(
    top, acme, others, version
):
    network = Network(rules_of(top + FLOODS + hosts(acme, version, others)), version=version)
    reflect(network, "acme", [ACME], Load(0, 800, 1))
    reflect(network, "neighbour", [NEIGHBOUR], Load(0, 800, 1))
    network.run(5)
    assert network.share("acme") == 1
    assert network.share("neighbour") < 0.2
    assert sorted(network.attacks()) == [
        f"ntp_reflection at {ip_address(network.server(n))}" for n in (ACME, NEIGHBOUR)
    ]


@pytest.mark.parametrize("keys", ["report_only = true", "floods.packets_per_second = 5000"])
def test_a_carpets_filter_leaves_out_a_lenient_host(keys):
    network = Network(rules_of(FLOODS + hosts(keys)))
    reflect(network, "carpet", range(NEIGHBOUR, 120), Load(0, 1200, 1))
    reflect(network, "acme", [ACME], Load(0, 100, 1))
    network.run(5)
    assert (network.share("acme"), network.attacks()) == (1, ["ntp_reflection at 198.51.100.0/24"])
    assert network.share("carpet") < 0.2


def test_lenient_hosts_bring_no_filter_on_their_network():
    keys = "floods.packets_per_second = 5000"
    network = Network(rules_of(FLOODS + hosts(keys, others=keys)))
    reflect(network, "both", [ACME, NEIGHBOUR], Load(0, 1500, 1))
    assert (network.run(3).share("both"), network.attacks()) == (1, [])


def test_stricter_hosts_have_their_own_threshold_and_still_show_a_carpet():
    tables = "".join(
        f"[[host]]\nname = 'h{n}'\naddresses = ['198.51.100.{n}']\nfloods.packets_per_second = 100\n"
        for n in range(50)
    )
    for numbers, rate, target in (([7], 200, "198.51.100.7"), (range(50), 1000, "198.51.100.0/24")):
        network = Network(rules_of(FLOODS + tables))
        reflect(network, "flood", numbers, Load(0, rate, 1))
        assert network.run(4).attacks() == [f"ntp_reflection at {target}"]


def test_a_hosts_network_is_one_target():
    table = "[[host]]\nname = 'acme'\naddresses = ['198.51.100.16/28']\nreport_only = true\n"
    network = Network(rules_of(FLOODS + table))
    reflect(network, "acme", range(16, 32), Load(0, 1000, 1))
    assert (network.run(3).share("acme"), network.attacks()) == (1, ["ntp_reflection at 198.51.100.16/28"])


def test_a_hosts_capacity_limits_its_own_traffic_alone():
    network = Network(rules_of(FLOODS + hosts("floods.capacity_megabits = 4")))
    for name, number in (("acme", ACME), ("neighbour", NEIGHBOUR)):
        sink = udp.Service(network, (network.server(number), 5004), "silent")
        udp.senders(network, name, sink, Load(0, 800, 4), flows=20, size=1200)
    network.run(14)
    assert network.share("neighbour") == 1
    assert 0.35 < network.share("acme") < 0.75


def test_a_reload_that_sets_report_only_lifts_that_hosts_filter_alone():
    network = Network(rules_of(FLOODS + hosts("")))
    reflect(network, "acme", [ACME], Load(0, 800, 0.5))
    reflect(network, "neighbour", [NEIGHBOUR], Load(0, 800, 1.2))
    seen = []
    for seconds in (2.4, 2.7):
        network.after(seconds, lambda: seen.append(len(network.gateway.leases.automatic)))
    network.after(2.5, network.gateway.apply, rules_of(FLOODS + hosts("report_only = true")))
    network.run(3)
    assert seen == [2, 1]
    assert str(network.gateway.leases.automatic[0].held.lease.match.to) == "198.51.100.21/32"
