"""The chains that a rules file calls for, read as data."""

import re
from pathlib import Path

import pytest

from inline.kernel.firewall.chains import CHAIN_PREFIX, FAMILIES, HOOKS, IPV4, IPV6, JUDGING
from inline.kernel.firewall.conntrack import extensions, starts_tracking
from inline.kernel.firewall.install import sets_of
from inline.kernel.firewall.plan import lay_out
from inline.kernel.firewall.save_restore import planned
from tests.script import rules_of

RELEASED_SETS = Path(__file__).with_name("released-sets.txt")
EVERYTHING = "dns = { requests_per_second = 5, drop_unsolicited = true }\nfloods = {}\ntcp.syn_proxy = 1"
VARIANTS = ["", "[dns]", "[tcp]", "tcp.syn_proxy = 3", EVERYTHING, f"report_only = true\n{EVERYTHING}"]


def plan_of(toml, family=IPV4, may_untrack=False):
    return lay_out(rules_of(toml), family, may_untrack=may_untrack)


def specs(plan, chain, table=JUDGING):
    return planned(plan)[table].get(chain, [])


def targets(plan):
    return {found[1] for rule in plan.rules if (found := re.search(r"-j (\S+)", rule.spec))}


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.tool)
@pytest.mark.parametrize("toml", VARIANTS)
class TestEveryPlan:
    def test_each_jump_has_its_chain_and_each_match_its_set(self, toml, family):
        plan = plan_of(toml, family, may_untrack=True)
        tables, sets = planned(plan), {each.name for each in sets_of(plan)}
        for table, _, spec in plan.rules:
            assert set(re.findall(r"-[jg] (INLINE-\S+)", spec)) <= tables[table].keys()
            assert set(re.findall(r"-set (inline-\S+)", spec)) <= sets

    def test_it_never_overrules_the_operators_firewall(self, toml, family):
        plan = plan_of(toml, family, may_untrack=True)
        assert "ACCEPT" not in targets(plan)
        assert all(rule.chain.startswith(CHAIN_PREFIX) for rule in plan.rules)
        final = {
            rule.chain
            for rule in plan.rules
            if re.search("-j (NFQ|SYNPROXY)", rule.spec) and rule.table != JUDGING
        }
        assert final <= {"INLINE-TCP-ANSWERS"}  # whose packets the worker always drops


def test_report_only_leaves_no_rule_that_could_stop_a_packet_unasked():
    plan = plan_of("report_only = true\ndns.offload = false\ntcp.syn_proxy = 3")
    assert not targets(plan) & {"DROP", "SYNPROXY"}


def test_a_family_without_servers_gets_only_the_block_list():
    plan = plan_of("gateway.servers = ['198.51.100.1']\n[dns]\n[tcp]", IPV6)
    assert set(planned(plan)) == {"raw"}
    assert "NFQUEUE" not in targets(plan)


def test_a_block_spares_neighbour_discovery():
    spared = specs(plan_of("", IPV6), "INLINE-BLOCK", "raw")
    assert "-p ipv6-icmp -m icmp6 --icmpv6-type 135 -m hl --hl-eq 255 -j RETURN" in spared[:-1]


@pytest.mark.parametrize(("fail_open", "bypass"), [("true", " --queue-bypass"), ("false", "")])
def test_a_queue_without_a_worker_passes_packets_only_if_the_gateway_fails_open(fail_open, bypass):
    plan = plan_of(f"gateway = {{ servers = ['198.51.100.1'], fail_open = {fail_open} }}\n[dns]")
    assert specs(plan, "INLINE-DNS-BY-DST") == [f"-j NFQUEUE --queue-num 5300{bypass}"]


class TestDns:
    @pytest.mark.parametrize(
        ("toml", "is_queued"),
        [("dns.responses_per_second = 5", False), ("dns.requests_per_second = 5", True)],
    )
    def test_all_queries_are_queued_only_if_a_rule_needs_them(self, toml, is_queued):
        assert ("-j INLINE-DNS-BY-SRC" in specs(plan_of(toml), "INLINE-DNS-QUERY")) == is_queued

    def test_allowed_clients_leave_before_anything_else(self):
        plan = plan_of(EVERYTHING)
        for chain, client in (("INLINE-DNS-QUERY", "src"), ("INLINE-DNS-RESPONSE", "dst")):
            assert specs(plan, chain)[0] == f"{IPV4.allowed(client)} -j RETURN"

    def test_it_starts_no_tracking_by_itself(self):
        plan = plan_of("[dns]", may_untrack=True)
        assert not starts_tracking(plan)
        assert "CT" not in targets(plan)

    @pytest.mark.parametrize("may_untrack", [True, False])
    def test_beside_tcp_it_is_untracked_if_the_host_allows(self, may_untrack):
        assert ("CT" in targets(plan_of("[dns]\n[tcp]", may_untrack=may_untrack))) == may_untrack

    def test_more_ports_than_one_match_holds_are_all_covered(self):
        ports = list(range(5300, 5380, 2))
        routes = [spec for spec in specs(plan_of(f"dns.ports = {ports}"), "INLINE-DNS") if "QUERY" in spec]
        groups = [re.search(r"--dports (\S+)", spec)[1].split(",") for spec in routes]
        assert [int(port) for group in groups for port in group] == ports
        assert max(map(len, groups)) == 15


class TestTcp:
    @pytest.mark.parametrize(("ports", "match"), [('"all"', "1:65535"), ('[22, "80-90"]', "22,80:90")])
    def test_ranges_of_ports_cost_one_rule_each_way(self, ports, match):
        forward = planned(plan_of(f"tcp.ports = {ports}"))[JUDGING]["INLINE-FORWARD"]
        assert [spec.split()[5] for spec in forward if "-p tcp -m multiport" in spec] == [match, match]

    def test_loopback_packets_are_judged_once(self):
        chains = planned(plan_of("[tcp]"))[JUDGING]
        assert {CHAIN_PREFIX + hook for hook in HOOKS} & chains.keys() == {
            "INLINE-INPUT",
            "INLINE-FORWARD",
            "INLINE-OUTPUT",
        }
        assert all(spec.startswith("! -i lo ") for spec in chains["INLINE-INPUT"])

    @pytest.mark.parametrize(("mode", "is_planned"), [(0, False), (1, True), (3, True)])
    def test_the_proxy_is_planned_unless_it_is_off(self, mode, is_planned):
        assert ("SYNPROXY" in targets(plan_of(f"tcp.syn_proxy = {mode}"))) == is_planned

    def test_an_automatic_proxy_takes_only_the_services_in_its_set(self):
        [untrack] = [spec for spec in specs(plan_of(EVERYTHING), "INLINE-PREROUTING", "raw") if "CT" in spec]
        assert IPV4.member("synproxy", "dst,dst") in untrack


def test_no_rule_needs_a_match_that_rhels_kernel_lacks():
    plans = [plan_of(toml, family, may_untrack=True) for toml in VARIANTS for family in FAMILIES]
    assert not {"time", "u32"} & {
        name for plan in plans for rule in plan.rules for name in extensions(rule.spec)
    }


def test_a_released_sets_name_keeps_its_shape():
    """An upgrade takes over the sets that it finds, so a set of another shape needs another name."""
    released = dict(line.split(" ", 1) for line in RELEASED_SETS.read_text().splitlines())
    sets = [each for toml in VARIANTS for family in FAMILIES for each in sets_of(plan_of(toml, family))]
    assert [each for each in sets if released.get(each.name, each.options) != each.options] == []
    assert released.keys() & {each.name for each in sets}
