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


def test_script_announces_reflection_at_the_public_address_and_withdraws_it(lab, version):
    speaker(lab.gateway, plan.GATEWAY_WAN.v4, 64500, plan.CLIENT.v4, 64501, passive=True)
    inner, public = plan.SERVER.of(version), plan.GATEWAY_WAN.of(version)
    attack = Attack("x", inner, 0, 1, 0, vectors=[Vector("udp_flood", inner, "udp", "", 0, 1, public)])
    attack.filters = [
        {"to": inner, "protocol": "udp", "source_ports": [port], "limit": 0, "in_force": True}
        for port in (53, 161)
    ]

    def announced(**more):
        for mode in ("flowspec", "blackhole"):
            lab.gateway.run(SCRIPT, mode, input=json.dumps({"attack": attack.to_json(), **more}))
        return [*routes(lab.gateway, f"ipv{version}"), *routes(lab.gateway, f"ipv{version}-flowspec")]

    assert announced(test=True) == []
    blackhole, rule = announced()
    assert blackhole.startswith(f"{public}/")
    assert f"destination: {public}/" in rule and rule.endswith("[protocol: ==udp][source-port: ==161]")
    attack.end()
    assert announced() == []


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
    assert rule == f"[destination: {plan.SERVER.v4}/32][protocol: ==udp][source-port: ==123]"
    assert blackhole == f"{plan.SERVER.v4}/32"
    wait_for(lambda: not routes(lab.client, "ipv4-flowspec") | routes(lab.client, "ipv4"), "withdrawal", 90)
