"""deploy/gobgp-announce, between two real GoBGP daemons. The lab's client plays the upstream."""

import json
from pathlib import Path

import pytest
import tomlkit

from inline.attacks.record import Attack, Vector
from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood
from inline.lab.traffic.generate import flood_packets

SCRIPT = Path(__file__).parents[2] / "deploy/gobgp-announce"
FAMILIES = ("ipv4-unicast", "ipv6-unicast", "ipv4-flowspec", "ipv6-flowspec")


def speaker(host, own, number, peer, peer_number, *, passive):
    neighbour = {
        "config": {"neighbor-address": peer, "peer-as": peer_number},
        "transport": {"config": {"passive-mode": passive}},
        "timers": {"config": {"connect-retry": 1}},
        "afi-safis": [{"config": {"afi-safi-name": name}} for name in FAMILIES],
    }
    path = host.folder / f"{host.name}-gobgp.toml"
    path.write_text(
        tomlkit.dumps({"global": {"config": {"as": number, "router-id": own}}, "neighbors": [neighbour]})
    )
    host.start("gobgpd", "-f", path, "--api-hosts", "127.0.0.1:50051", "--pprof-disable")
    wait_for(lambda: peer in host.run("gobgp neighbor", check=False).stdout, "gobgpd to start")


def routes(host, family):
    return json.loads(host.run(f"gobgp -j global rib -a {family}").stdout)


class Announcer:
    """The script, with a GoBGP of its own, and a flood at a server that DNAT may hide."""

    def __init__(self, lab, version):
        speaker(lab.gateway, plan.GATEWAY_WAN.v4, 64500, plan.CLIENT.v4, 64501, passive=True)
        self.host, self.version, self.server = lab.gateway, version, plan.SERVER.of(version)

    def attack(self, *matches, public=None):
        vectors = [Vector("udp_flood", self.server, "udp", "", 0, 1, public)]
        common = {"to": self.server, "protocol": "udp", "limit": 0, "in_force": True}
        return Attack("x", self.server, 0, 1, 0, vectors=vectors, filters=[common | each for each in matches])

    def announced(self, mode, attack, **more):
        self.host.run(SCRIPT, mode, input=json.dumps({"attack": attack.to_json(), **more}))
        return sorted(routes(self.host, f"ipv{self.version}" + "-flowspec" * (mode == "flowspec")))


def test_upstream_is_asked_to_drop_nothing_that_inline_would_pass(lab, version):
    script = Announcer(lab, version)
    attack = script.attack(
        *({"source_ports": [port], "length": [468, 488]} for port in (53, 161, 4500, 5060)),
        {"source_ports": [123], "length": ["76-96"]},
        {"source_ports": [19], "limit": 100},
        {"source_ports": [389], "fragments": True},
        {"source_ports": [123, 443]},
        {"source_ports": [1900], "from": plan.CLIENT.of(version), "ports": [80], "length": ["300-400", 500]},
    )
    assert script.announced("flowspec", attack, test=True) == []
    assert script.announced("flowspec", attack, report_only=True) == []
    ntp, ssdp = script.announced("flowspec", attack)
    monlist = {4: 468, 6: 488}[version]
    assert ntp.endswith(f"[protocol: ==udp][source-port: ==123][packet-length: =={monlist}]")
    assert f"[source: {plan.CLIENT.of(version)}/" in ssdp
    assert ssdp.endswith("[destination-port: ==80][source-port: ==1900][packet-length: >=300&<=400 ==500]")
    attack.end()
    assert script.announced("flowspec", attack) == []


def test_public_address_is_announced_but_the_gateway_is_never_blackholed(lab, version):
    script, uplink = Announcer(lab, version), plan.GATEWAY_WAN.of(version)
    at_uplink = script.attack({"source_ports": [1900]}, {"source_ports": [19], "ports": [80]}, public=uplink)
    [rule] = script.announced("flowspec", at_uplink)
    assert f"destination: {uplink}/" in rule and rule.endswith("[source-port: ==1900]")
    assert script.announced("blackhole", at_uplink) == []

    routed = script.attack()
    assert script.announced("blackhole", routed, report_only=True) == []
    assert [each.partition("/")[0] for each in script.announced("blackhole", routed)] == [script.server]
    routed.end()
    assert script.announced("blackhole", routed) == []


@pytest.mark.long
def test_upstream_hears_of_a_real_flood_and_of_its_end(lab, run_inline):
    speaker(lab.client, plan.CLIENT.v4, 64501, plan.GATEWAY_WAN.v4, 64500, passive=True)
    speaker(lab.gateway, plan.GATEWAY_WAN.v4, 64500, plan.CLIENT.v4, 64501, passive=False)
    wait_for(lambda: "Establ" in lab.client.run("gobgp neighbor").stdout, "the BGP session", 60)
    events = 'events = ["attack_started", "attack_changed", "attack_ended"]'
    tables = [
        f'[[notify]]\ncommand = ["{SCRIPT}", "{mode}"]\n{events}\n' for mode in ("flowspec", "blackhole")
    ]
    inline = run_inline("[floods]\npackets_per_second = 500\n" + "".join(tables))
    assert inline.cli("notify", "test").stdout.count(": sent") == 2
    with Flood(lab.client, list(flood_packets("ntp-reflection", 2000)), rate=3000, seconds=60):
        [rule] = wait_for(lambda: routes(lab.client, "ipv4-flowspec"), "the FlowSpec rule")
        [blackhole] = wait_for(lambda: routes(lab.client, "ipv4"), "the blackhole")
    assert rule.startswith(f"[destination: {plan.SERVER.v4}/32]")
    assert rule.endswith("[source-port: ==123][packet-length: ==468]")
    assert blackhole == f"{plan.SERVER.v4}/32"
    wait_for(lambda: not routes(lab.client, "ipv4-flowspec") | routes(lab.client, "ipv4"), "withdrawal", 90)
