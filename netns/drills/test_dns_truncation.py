"""Real clients follow each kind of truncated reply to TCP, behind DNAT and a default-DROP firewall."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood
from netns import forged
from netns.lookups import run_into_debt
from netns.servers import dig, start_bind, start_unbound

SOURCE = Path(__file__).parents[1] / "getaddrinfo.c"
ALWAYS_SLIP = "dns = { responses_per_second = 1, window = 3600, slip = 1 }"
SURGE = "dns.nxdomain_surge_per_second = 20"
# A name to ask for, by the reason for which its reply is truncated.
SLIPS = [
    ("dns_response_rate", "www.example.test"),
    ("dns_response_rate", "crowded.example.test"),  # without EDNS, BIND truncates it and leaves records in
    ("dns_nodata_rate", "large.example.test"),
    ("dns_nxdomain_rate", "missing.example.test"),
]
SURGED = [("dns_nxdomain_surge", "host7.example.test"), ("dns_nxdomain_surge", "typo.example.test")]


def with_glibc(program):
    subprocess.run(["gcc", "-o", program, SOURCE], check=True)


def with_musl(program):
    """musl learned TCP in 1.2.4, after Debian 12's. Zig's compiler carries a later one."""
    tools = program.parent / "zig"
    subprocess.run([sys.executable, "-m", "pip", "install", "--target", tools, "ziglang==0.17.1"], check=True)
    target = f"--target={os.uname().machine}-linux-musl"
    environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": str(tools / "cache")}
    subprocess.run([tools / "ziglang/zig", "cc", target, "-o", program, SOURCE], check=True, env=environment)


def clients_of(lab, server, program):
    """For each client, a function from a name to what the client makes of it."""
    settings = lab.folder / "resolv.conf"
    settings.write_text(f"nameserver {server}\n")
    start_unbound(lab.client, plan.CLIENT.v4, upstream=server)
    in_private = (
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount --bind "$0" /etc/resolv.conf && exec "$@"',
        settings,
    )

    def with_dig(name, *words, server):
        printed = dig(lab.client, name, "+noall", "+comments", *words, server=server).split()
        return printed[printed.index("status:") + 1], printed[printed.index("ANSWER:") + 1]

    return {
        "the C library": lambda name: lab.client.run(*in_private, program, f"{name}.").stdout.strip(),
        "Unbound": lambda name: with_dig(name, "+recurse", server="127.0.0.1"),
        "dig": lambda name: with_dig(name, server=server),
        "dig without EDNS": lambda name: with_dig(name, "+noedns", server=server),
    }


@pytest.mark.parametrize(
    "build", [with_glibc, pytest.param(with_musl, marks=[pytest.mark.long, pytest.mark.timeout(900)])]
)
def test_each_client_gets_what_it_would_without_inline(lab, run_inline, tmp_path, build):
    build(tmp_path / "getaddrinfo")
    start_bind(lab.server, options="rrset-order { order none; };")
    server = lab.dnat(53).v4
    lab.gateway.iptables("-P FORWARD DROP")
    lab.gateway.iptables("-A FORWARD -m conntrack --ctstate DNAT -j ACCEPT")
    lab.server.run("iptables -w -A INPUT -p tcp --tcp-flags PSH PSH")
    clients = clients_of(lab, server, tmp_path / "getaddrinfo")
    usual = {(who, name): ask(name) for who, ask in clients.items() for _, name in SLIPS + SURGED}
    assert usual["the C library", "www.example.test"] == plan.SERVER.v4
    assert usual["Unbound", "missing.example.test"] == ("NXDOMAIN,", "0,")

    def assert_followed(cases):
        for reason, name in cases:
            for who, ask in clients.items():
                before = segments_with_data()
                assert ask(name) == usual[who, name], f"{who} asked for {name}"
                assert segments_with_data() > before, f"{who} asked for {name}, and needed no TCP"
            wait_for(lambda reason=reason: slipped(reason), f"a slip for {reason}")

    def segments_with_data():
        return int(lab.server.run("iptables -w -nvxL INPUT 1").stdout.split()[0])

    def slipped(reason):
        return inline.metric("inline_verdicts_total", verdict="slip", reason=reason)

    inline = run_inline(ALWAYS_SLIP)
    for _, name in SLIPS:
        run_into_debt(lab, inline, name, "A", 4, server, sources="192.0.2.128/25")
    assert_followed(SLIPS)

    inline.write_rules(SURGE)
    inline.cli("reload")
    with Flood(lab.client, forged.queries(1000, "????????.example.test", "A", server), rate=200, seconds=100):
        wait_for(lambda: slipped("dns_nxdomain_surge"), "the surge")
        assert_followed(SURGED)
