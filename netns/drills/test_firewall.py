"""The chains on a real kernel: what they queue, what they leave alone, and how they come and go."""

import json
import os
import shutil
from contextlib import ExitStack, closing
from ipaddress import ip_address

import pytest

from inline.errors import InlineError
from inline.kernel import tools
from inline.kernel.firewall import iptables
from inline.kernel.firewall.install import Condition, remove_firewall
from inline.kernel.nfqueue.binding import Limit
from inline.kernel.nfqueue.counters import queue_counters
from inline.kernel.nfqueue.queue import Queue
from inline.lab import plan
from inline.lab.gateway import INLINE, Inline
from inline.lab.link import Link, addresses, send
from inline.lab.stamp import udp
from netns.chains import (
    DNS_QUEUE,
    WITH_COOKIE,
    Reader,
    answered,
    exchange,
    install,
    lost,
    ruleset,
    take_away_string_match,
)

BOTH = "dns.requests_per_second = 5\n[tcp]"
OPERATORS_RULES = (
    "-A FORWARD -p udp --dport 9 -m comment --comment 'not -j INLINE-FORWARD' -j DROP",
    "-t mangle -A FORWARD -p tcp --syn -j TCPMSS --clamp-mss-to-pmtu",
    "-t security -A FORWARD -p udp --dport 7 -j DROP",
    "-t raw -P OUTPUT ACCEPT",
)


def remove(lab):
    with lab.gateway.entered():
        return remove_firewall()


def check(lab, firewall):
    with lab.gateway.entered():
        return firewall.check()


def queued(lab, firewall):
    with lab.gateway.entered():
        return firewall.queued()[DNS_QUEUE]


@pytest.fixture(params=["nft", "legacy"])
def back_end(request, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name in ("iptables", "ip6tables"):
        for job in ("", "-save", "-restore"):
            (tmp_path / f"{name}{job}").symlink_to(shutil.which(f"xtables-{request.param}-multi"))
    return request.param


def test_installing_twice_is_installing_once_and_removal_leaves_the_ruleset_as_found(lab, back_end):
    for rule in OPERATORS_RULES:
        lab.gateway.iptables(rule)
    found = ruleset(lab.gateway)
    install(lab, BOTH)
    once = ruleset(lab.gateway)
    firewall = install(lab, BOTH)
    assert ruleset(lab.gateway) == once != found
    assert check(lab, firewall) == Condition.INTACT
    with Reader(lab.gateway) as reader:
        assert answered(lab.client, lab.server, plan.SERVER.v6)
    assert len(reader.packets) == queued(lab, firewall) == 2

    assert remove(lab)
    assert ruleset(lab.gateway) == found
    assert not remove(lab)


def test_tables_that_inline_made_go_with_it_unless_the_operator_has_moved_in(lab):
    install(lab, BOTH)
    install(lab, "")
    remove(lab)
    assert lab.gateway.run("nft list ruleset").stdout == ""

    install(lab, BOTH)
    lab.gateway.run("iptables -t raw -A OUTPUT -p udp --dport 9 -j DROP")
    lab.gateway.run("ip6tables -t security -P INPUT DROP")
    remove(lab)
    assert lab.gateway.run("nft list tables").stdout.split("\n") == [
        "table ip raw",
        "table ip6 security",
        "",
    ]


@pytest.mark.parametrize("state", ["running", "dead", "overloaded"])
def test_the_operators_drops_hold(lab, state):
    """An accept, a bypass and an overflow each skip the rest of the table that queued the packet."""
    firewall = install(lab, "dns.requests_per_second = 5\ndns.ports = [53, 54, 55, 56, 57]")
    lab.gateway.iptables("-A FORWARD -p udp --dport 54 -j DROP")
    lab.gateway.iptables("-t mangle -A FORWARD -p udp --dport 55 -j DROP")
    lab.gateway.run(
        "nft -f -",
        input="table inet own { chain late { type filter hook forward priority 500; udp dport 56 drop; }; }",
    )
    lab.gateway.iptables("-t security -A FORWARD -p udp --dport 57 -j DROP")
    assert check(lab, firewall) == Condition.DAMAGED
    with lab.gateway.entered(), ExitStack() as stack:
        firewall.install()
        if state == "running":
            stack.enter_context(Reader(lab.gateway))
        if state == "overloaded":
            stack.enter_context(closing(Queue([DNS_QUEUE], Limit(1, fail_open=True))))
            assert lost(lab.client, lab.server, plan.SERVER.v4)
            assert queue_counters()[DNS_QUEUE].waiting == 1
        for client, server in zip(plan.CLIENT, plan.SERVER, strict=True):
            with Link(lab.server) as tap:
                send(lab.client, [udp((client, 4000), (server, port), b"x") for port in range(54, 58)] * 20)
                assert answered(lab.client, lab.server, server)
                assert len(tap.take()) == 1


def test_an_accept_in_the_operators_tables_does_not_hide_traffic_from_inline(lab):
    for table in ("raw -A PREROUTING", "mangle -A FORWARD", "filter -A FORWARD"):
        lab.gateway.iptables(f"-t {table} -j ACCEPT")
    lab.gateway.iptables("-P FORWARD DROP")
    firewall = install(lab)
    assert answered(lab.client, lab.server, plan.SERVER.v4)
    assert queued(lab, firewall) == 1


def test_a_drop_policy_in_the_judging_table_is_never_overruled(lab):
    firewall = install(lab, BOTH)
    lab.gateway.run("iptables -t security -P FORWARD DROP")
    assert check(lab, firewall) == Condition.DAMAGED
    firewall = install(lab, BOTH)
    assert lost(lab.client, lab.server, plan.SERVER.v4)
    assert "nothing is judged in security FORWARD" in firewall.notes[0]
    assert check(lab, firewall) == Condition.INTACT
    lab.gateway.run("iptables -t security -P FORWARD ACCEPT")
    assert check(lab, firewall) == Condition.DAMAGED


def test_with_nobody_reading_traffic_follows_fail_open(lab, version):
    server = plan.SERVER.of(version)
    install(lab)
    assert answered(lab.client, lab.server, server)
    install(lab, "gateway.fail_open = false\ndns.responses_per_second = 5")
    assert lost(lab.client, lab.server, server)
    assert answered(lab.client, lab.server, server, port=5353)


def test_forwarded_local_and_loopback_packets_are_each_queued_once(lab, version):
    server, local = plan.SERVER.of(version), plan.GATEWAY_LAN.of(version)
    install(lab, "dns.requests_per_second = 5")
    with Reader(lab.gateway) as reader:
        for asker, answerer, address in [
            (lab.client, lab.server, server),
            (lab.client, lab.gateway, local),
            (lab.gateway, lab.server, server),
            (lab.gateway, lab.gateway, local),
        ]:
            assert answered(asker, answerer, address)
            assert len(reader.packets) == 2
            reader.seen[DNS_QUEUE].clear()


@pytest.mark.parametrize(
    ("toml", "plain", "with_cookie", "upstream"),
    [
        ("responses_per_second = 5\nexempt_cookies = false", 1, 1, 0),
        ("responses_per_second = 5", 1, 2, 0),
        ("requests_per_second = 5", 2, 2, 0),
        ("responses_per_second = 5\ndrop_unsolicited = true", 1, 2, 2),
    ],
)
def test_only_the_packets_that_the_rules_need_are_queued(lab, toml, plain, with_cookie, upstream):
    firewall = install(lab, f"[dns]\n{toml}")
    for client, server in zip(plan.CLIENT, plan.SERVER, strict=True):
        before = queued(lab, firewall)
        assert answered(lab.client, lab.server, server)
        assert queued(lab, firewall) - before == plain
        assert answered(lab.client, lab.server, server, query=WITH_COOKIE)
        assert queued(lab, firewall) - before == plain + with_cookie
        assert answered(lab.server, lab.client, client)
        assert answered(lab.client, lab.server, server, port=123)
        assert queued(lab, firewall) - before == plain + with_cookie + upstream


def test_a_lookup_from_a_servers_own_dns_port_is_queued_both_ways(lab):
    firewall = install(lab, "dns.drop_unsolicited = true")
    with (
        lab.client.listen(plan.CLIENT.v4, 53, udp=True) as remote,
        lab.server.listen("0.0.0.0", 53, udp=True) as own,
    ):
        own.connect((plan.CLIENT.v4, 53))
        assert exchange(own, remote)
    assert queued(lab, firewall) == 2


def test_more_ports_than_one_match_holds_and_a_server_list_of_everything(lab):
    firewall = install(
        lab, f'gateway.servers = ["0.0.0.0/0"]\n[dns]\nall_per_second = 9\nports = {list(range(100, 140))}'
    )
    for port in (99, 100, 115, 139, 140):
        assert answered(lab.client, lab.server, plan.SERVER.v4, port=port)
    assert queued(lab, firewall) == 3


def test_a_fragmented_response_is_queued_whole_without_conntrack(lab, version):
    install(lab)
    with Reader(lab.gateway) as reader:
        assert answered(lab.client, lab.server, plan.SERVER.of(version), answer=bytes(20_000))
    (packet,) = reader.packets
    assert int.from_bytes(packet[2:4] if version == 4 else packet[4:6]) == 20_008 + 20 * (version == 4)
    assert lab.gateway.run("conntrack -C").stdout.strip() == "0"


def test_behind_dnat_both_directions_are_queued_with_the_inner_address(lab, version):
    public = lab.dnat(5353, 53).of(version)
    install(lab, BOTH)
    with (
        Reader(lab.gateway) as reader,
        lab.server.listen(plan.SERVER.of(version), 53, udp=True) as server,
        lab.client.connect(public, 5353, udp=True) as client,
    ):
        assert exchange(client, server)
    ends = (ip_address(plan.CLIENT.of(version)).packed, ip_address(plan.SERVER.of(version)).packed)
    assert [addresses(packet) for packet in reader.packets] == [ends, ends[::-1]]


def test_every_kind_of_tampering_is_noticed_and_mended(lab, back_end):
    firewall = install(lab, BOTH)
    installed = ruleset(lab.gateway)
    for tampering in [
        "iptables -t security -F",
        "ip6tables -t raw -F",
        "iptables -t security -D FORWARD 1",
        "iptables -t security -A FORWARD -j INLINE-FORWARD",
        "ip6tables -t security -I INLINE-DNS -j RETURN",
        "ipset flush",
        "ipset del inline-servers4 198.51.100.0/24",
        "nft flush chain inet inline fragment6",
        *(["nft flush ruleset"] if back_end == "nft" else []),
    ]:
        assert check(lab, firewall) == Condition.INTACT
        lab.gateway.run(tampering)
        assert check(lab, firewall) == Condition.DAMAGED, tampering
        with lab.gateway.entered():
            firewall.install()
        assert ruleset(lab.gateway) == installed
    lab.gateway.iptables("-A INPUT -p udp --dport 9 -j DROP")
    assert check(lab, firewall) == Condition.INTACT


def test_a_reload_keeps_the_count_of_queued_packets(lab, back_end):
    install(lab)
    assert answered(lab.client, lab.server, plan.SERVER.v4)
    assert queued(lab, install(lab, "dns.responses_per_second = 9")) == 1
    assert queued(lab, install(lab, "gateway.fail_open = false\ndns.responses_per_second = 9")) == 1


@pytest.mark.parametrize("running", [False, True], ids=["start", "reload"])
def test_an_install_that_fails_half_way_changes_nothing(lab, tmp_path, monkeypatch, running):
    if running:
        old = install(lab, '[gateway]\nservers = ["198.51.100.53"]\n[tcp]')
    before = ruleset(lab.gateway)
    take_away_string_match(tmp_path, monkeypatch)
    with pytest.raises(
        InlineError, match=r"^ip6tables-restore has no `absent` extension here; install .*\)$"
    ):
        install(lab)
    assert ruleset(lab.gateway) == before
    assert not running or check(lab, old) == Condition.INTACT


NATIVE_RULES = """
    table ip nat { chain ts-postrouting { meta mark set 1; }; }
    table ip mangle { chain PREROUTING { type filter hook prerouting priority -150; meta mark set 1; }; }
    table ip6 raw { chain PREROUTING { type filter hook prerouting priority -300; ct zone set 0; }; }
    table ip security { chain own { type filter hook input priority 5; tcp dport { 1, 2 } accept; }; }
"""


def test_native_rules_in_iptables_own_tables_stop_no_start_rollback_or_removal(lab, tmp_path, monkeypatch):
    lab.gateway.run("nft -f -", input=NATIVE_RULES)
    firewall = install(lab, BOTH)
    installed = lab.gateway.run("nft --stateless list ruleset").stdout
    assert answered(lab.client, lab.server, plan.SERVER.v4)
    assert (queued(lab, firewall), check(lab, firewall)) == (2, Condition.INTACT)

    with monkeypatch.context() as patch:
        take_away_string_match(tmp_path, patch)
        with pytest.raises(InlineError, match="no `absent` extension"):
            install(lab)
    assert check(lab, firewall) == Condition.INTACT
    lab.gateway.run("iptables -t security -F INLINE-DNS")
    assert check(lab, firewall) == Condition.DAMAGED
    install(lab, BOTH)
    assert sorted(lab.gateway.run("nft --stateless list ruleset").stdout.split()) == sorted(installed.split())

    assert remove(lab)
    left = lab.gateway.run("nft list ruleset").stdout
    assert ("inline" in left.lower(), left.count("meta mark set"), left.count("zone set")) == (False, 2, 1)


def test_a_chain_that_a_native_rule_holds_on_to_is_emptied(lab):
    install(lab, "")
    lab.gateway.run("nft add rule ip raw PREROUTING ip saddr vmap { 192.0.2.9 : jump INLINE-BLOCKED }")
    with pytest.raises(InlineError, match="could only be emptied"):
        remove(lab)
    assert answered(lab.client, lab.server, plan.SERVER.v4, source="192.0.2.9")
    assert lab.gateway.run("ipset list -name").stdout + lab.gateway.run("ip6tables-save").stdout == ""


def test_a_native_chain_in_the_place_of_iptables_own_is_named(lab):
    lab.gateway.run(
        "nft -f -", input="table ip raw { chain PREROUTING { type filter hook prerouting priority 7; }; }"
    )
    before = lab.gateway.run("nft list ruleset").stdout
    with pytest.raises(InlineError, match="chain named PREROUTING"):
        install(lab)
    assert lab.gateway.run("nft list ruleset").stdout == before


def test_show_and_remove_work_with_the_daemon_dead(lab):
    inline = Inline(lab.gateway, "dns.responses_per_second = 5")
    planned = inline.json("firewall", "show")
    assert not planned["installed"]

    install(lab)
    assert answered(lab.client, lab.server, plan.SERVER.v4)
    inline.rules_path.write_text("not TOML")
    shown = inline.json("firewall", "show")
    assert shown["installed"]
    assert len(shown["rules"]) == len(planned["rules"])
    assert shown["sets"].keys() == planned["sets"].keys()
    assert shown["sets"]["inline-servers4"] == 1
    assert " 1  -A INLINE-DNS-BY-DST -j NFQUEUE --queue-num 5300" in inline.cli("firewall", "show").stdout

    assert "Removed" in inline.cli("firewall", "remove").stdout
    assert ruleset(lab.gateway) == [""]


def test_without_privilege_remove_says_so_in_one_line_and_the_plan_can_still_be_shown(lab):
    unprivileged = ("setpriv", "--bounding-set=-net_admin,-net_raw", *INLINE, "firewall")
    done = lab.gateway.run(*unprivileged, "remove", check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "needs root" in done.stderr
    rules = Inline(lab.gateway, BOTH).rules_path
    shown = json.loads(lab.gateway.run(*unprivileged, "show", "--planned", "--json", "--rules", rules).stdout)
    assert any("NFQUEUE" in line["rule"] for line in shown["rules"])


def test_an_edit_that_keeps_a_tables_size_is_noticed(lab, back_end, monkeypatch):
    firewall = install(lab)
    assert check(lab, firewall) == Condition.INTACT
    with lab.gateway.entered():
        tools.run("iptables", "-t", "raw", "-R", "INLINE-BLOCKED", "1", "-j", "RETURN")
    monkeypatch.setattr(iptables, "LEGACY_LOOK_SECONDS", 0.001)
    assert check(lab, firewall) == Condition.DAMAGED
