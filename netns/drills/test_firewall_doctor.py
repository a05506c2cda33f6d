"""`inline doctor` on hosts with real faults."""

import json
import shutil
from contextlib import closing
from functools import partial

import pytest

from inline.cli import firewall
from inline.kernel import tools
from inline.kernel.doctor import examine, network
from inline.kernel.firewall import saved_rulesets
from inline.kernel.nfqueue.binding import Limit
from inline.kernel.nfqueue.queue import Queue
from inline.lab.gateway import INLINE, Inline
from netns.chains import DNS_QUEUE, install, rules_of, ruleset, take_away_string_match

RULES = "dns.responses_per_second = 5\n[tcp]"


def faults(lab, toml=RULES):
    with lab.gateway.entered():
        findings = examine(rules_of(toml))
    assert all((finding.fix is None) == (finding.status == "ok") for _, finding in findings)
    return {check: finding for check, finding in findings if finding.status != "ok"}


def test_a_healthy_host_passes_every_check_and_is_not_changed(lab):
    report = Inline(lab.gateway, RULES).json("doctor")
    assert report["ok"]
    assert {each["status"] for each in report["checks"]} == {"ok"}
    assert {each["check"] for each in report["checks"]} == {
        *("privileges", "tools", "back_end", "kernel", "queues", "forwarding", "conntrack"),
        *("other_firewalls", "fast_path"),
    }
    assert ruleset(lab.gateway) == [""]


def test_without_privilege_it_says_so_and_exits_1(lab):
    rules = Inline(lab.gateway, RULES).rules_path
    done = lab.gateway.run(
        "setpriv", "--bounding-set=-net_admin", *INLINE, "doctor", "--rules", rules, check=False
    )
    assert done.returncode == 1
    assert done.stdout.startswith("fail    privileges: this process lacks CAP_NET_ADMIN, so")
    assert "fix: use sudo" in done.stdout


def test_in_a_user_namespace_it_warns_that_slips_vanish(lab):
    rules = Inline(lab.gateway, RULES).rules_path
    done = lab.gateway.run("unshare", "-Urn", *INLINE, "doctor", "--json", "--rules", rules, check=False)
    assert "no slipped reply arrives" in json.loads(done.stdout)["checks"][0]["detail"]


def test_missing_tools_are_named(lab, monkeypatch, tmp_path):
    (tmp_path / "ip").symlink_to(shutil.which("ip"))
    monkeypatch.setattr(tools, "SYSTEM_FOLDERS", ())
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "iptables-restore" in faults(lab)["tools"].detail


def test_missing_kernel_support_is_found_by_trying(lab, tmp_path, monkeypatch):
    take_away_string_match(tmp_path, monkeypatch)
    assert "no `absent` extension" in faults(lab)["kernel"].detail


def test_forwarding_is_needed_only_for_servers_on_other_hosts(lab):
    lab.gateway.sysctl("net.ipv4.ip_forward", 0)
    assert not faults(lab, 'gateway.servers = ["198.51.100.1"]')
    assert faults(lab)["forwarding"].status == "warning"
    found = faults(lab, 'gateway.servers = ["198.51.100.53"]')["forwarding"]
    assert found.status == "fail"
    assert found.fix.startswith("sysctl -w net.ipv4.ip_forward=1")


def test_with_nat_it_advises_on_conntrack_until_the_advice_is_taken(lab, monkeypatch):
    # The table's size belongs to the whole machine, so the flood is scaled to whatever it is.
    room = int(lab.gateway.read("/proc/sys/net/netfilter/nf_conntrack_max"))
    monkeypatch.setattr(network, "PLANNED_FLOOD_PER_SECOND", room // network.SHORT_UDP_TIMEOUT)
    lab.dnat(53)
    found = faults(lab)["conntrack"]
    assert "DNS is tracked, because this host has NAT in ip6 nat PREROUTING" in found.detail
    assert f"{network.UDP_TIMEOUT}=10" in found.fix
    lab.gateway.sysctl(network.UDP_TIMEOUT, 10)
    assert not faults(lab)
    lab.gateway.sysctl(network.UDP_TIMEOUT, 30)
    lab.gateway.iptables("-t raw -A PREROUTING -p udp --dport 53 -j CT --notrack")
    assert not faults(lab)


def test_it_tells_a_taken_queue_from_a_dead_inline_and_a_live_one(lab):
    with lab.gateway.entered(), closing(Queue([DNS_QUEUE], Limit(8, fail_open=True))):
        assert "another program holds queue 5300" in faults(lab)["queues"].detail
        install(lab)
        assert not faults(lab)
    assert "nothing reads their queues" in faults(lab)["queues"].detail


@pytest.mark.parametrize(
    ("command", "check", "words"),
    [
        ("iptables-legacy -A INPUT -p udp --dport 9 -j DROP", "back_end", "legacy back end has rules too"),
        ("ip6tables -t security -P INPUT DROP", "other_firewalls", "ip6tables security INPUT is DROP"),
        ("iptables -t security -A FORWARD -j ACCEPT", "other_firewalls", "before Inline sees them"),
        (
            "iptables -t raw -A PREROUTING -p tcp --dport 70:90 -j NOTRACK",
            "conntrack",
            "untracks TCP port 80",
        ),
        ("iptables -A FORWARD -j NFQUEUE --queue-num 5400", "other_firewalls", "uses Inline's queue 5400"),
    ],
)
def test_other_tools_rules_that_get_in_the_way(lab, command, check, words):
    lab.gateway.run(command)
    assert words in faults(lab)[check].detail


def test_a_host_where_the_syn_proxy_cannot_work_fails(lab):
    assert not faults(lab, "tcp.syn_proxy = 1")
    lab.dnat(80)
    assert "syn_proxy cannot work here" in faults(lab, "tcp.syn_proxy = 1")["conntrack"].detail


def test_other_firewalls_are_listed(lab):
    lab.gateway.run("iptables -N ufw-user-input")
    lab.gateway.run("nft -f -", input="table inet firewalld { chain zone { udp dport 9 drop; }; }")
    with lab.gateway.entered():
        assert (
            "found nftables inet firewalld, ufw;" in dict(examine(rules_of(RULES)))["other_firewalls"].detail
        )


@pytest.mark.parametrize(
    ("save", "load"), [("iptables-save --counters", "iptables-restore"), ("nft list ruleset", "nft -f")]
)
def test_a_ruleset_saved_while_inline_ran_loads_whole_once_it_is_stripped(lab, monkeypatch, save, load):
    saved = lab.folder / "etc/network/my firewall"
    saved.parent.mkdir(parents=True)
    (script := saved.with_name("script")).write_text("iptables -D FORWARD -j INLINE-FORWARD\n")
    monkeypatch.setattr(saved_rulesets, "found", partial(saved_rulesets.found, lab.folder))
    monkeypatch.setattr(saved_rulesets, "SETTLING_SECONDS", 0)
    for table in ("filter", "raw"):
        lab.gateway.iptables(f"-t {table} -A OUTPUT -p tcp --dport 23 -j DROP")
    install(lab, "[dns]\n[tcp]\n[floods]")
    saved.write_text(lab.gateway.run(save).stdout)
    # The server stands for the same host after a reboot.
    assert lab.server.run(*load.split(), saved, check=False).returncode
    assert faults(lab)["other_firewalls"].fix == f"inline firewall strip {saved}"
    firewall.strip()
    assert "INLINE" in script.read_text() and not saved_rulesets.found()
    lab.server.run(*load.split(), saved)
    loaded = lab.server.run(save).stdout
    assert "inline" not in loaded.lower() and loaded.count("dport 23") >= 2
