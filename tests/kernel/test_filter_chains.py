"""The rules for filters and for the sample, read as data."""

import pytest

from inline.engine.floods.filter import filter_of
from inline.kernel.enforcer import Held, static_filters
from inline.kernel.firewall.chains import IPV4, IPV6
from inline.kernel.firewall.conntrack import starts_tracking
from inline.kernel.firewall.filter_chains import chain_of, filter_chains
from inline.kernel.firewall.flood_chains import AUTOMATIC, OPERATORS
from inline.kernel.firewall.plan import lay_out
from inline.kernel.firewall.save_restore import planned
from inline.kernel.firewall.show import planned_for
from inline.rules.filters import FilterRules
from tests.script import rules_of

SERVERS = rules_of("").gateway.servers


def wanted(origin="manual", expires=None, only_reports=False, **keys):
    return Held.of(filter_of(FilterRules.model_validate(keys), origin), expires, only_reports)


def chains_for(*filters, family=IPV4, has_nat=False):
    return filter_chains(filters, family, SERVERS, has_nat=has_nat)


def test_a_filter_is_one_jump_and_a_chain_that_ends_in_its_drop():
    ntp = wanted(to="198.51.100.50", protocol="udp", source_ports=[123, 1900], expires=86400)
    chains = chains_for(ntp)
    assert chains[OPERATORS][1:] == [
        "-d 198.51.100.50/32 -p udp -m multiport --sports 123:1900 -m multiport ! --sports 124:1899"
        f" -m set --match-set inline-until-{ntp.id}-4 dst -g {chain_of(ntp)}"
    ]
    assert chains[chain_of(ntp)] == ["-j DROP"]
    assert chain_of(ntp) not in chains_for(ntp, family=IPV6)


def test_renewing_an_automatic_filter_changes_no_rule():
    first, renewed = (wanted("automatic", expires, to="198.51.100.50") for expires in (100, 102))
    assert chains_for(first) == chains_for(renewed)
    assert chains_for(first)[AUTOMATIC] == [f"-d 198.51.100.50/32 -g {chain_of(first)}"]


def test_a_new_limit_keeps_the_id_but_not_the_kernels_old_rate():
    slow, fast = (wanted(to="198.51.100.50", limit=limit) for limit in (10, 1_000_000))
    names = [
        chains_for(each)[f"{OPERATORS}-{each.id}"][0].split("--hashlimit-name ")[1].split()[0]
        for each in (slow, fast)
    ]
    assert slow.id == fast.id
    assert names[0] != names[1]
    assert max(map(len, names)) <= 15
    assert chains_for(slow)[chain_of(slow)] == chains_for(fast)[chain_of(fast)] == ["-j DROP"]  # it counts


def test_under_report_only_no_filter_drops():
    [static] = static_filters(rules_of("report_only = true\n[[filter]]\nprotocol = 'gre'"))
    assert chains_for(static)[chain_of(static)] == ["-j RETURN"]


def test_of_two_static_filters_with_one_match_the_first_holds():
    tables = "".join(f"[[filter]]\nports = 7\nlimit = {limit}\n" for limit in (50, 5, 500))
    assert [each.filter.limit for each in static_filters(rules_of(tables))] == [50]


def test_no_filter_cuts_off_neighbour_discovery():
    everything = wanted(to="::/0")
    assert "--icmpv6-type 135 -m hl --hl-eq 255 -j RETURN" in " ".join(
        chains_for(everything, family=IPV6)[f"{OPERATORS}-{everything.id}"]
    )


@pytest.mark.parametrize(
    ("keys", "has_nat", "asks_conntrack"),
    [
        ({"to": "192.0.2.1"}, True, True),
        ({"to": "192.0.2.1"}, False, False),
        ({"to": "198.51.100.50"}, True, False),
        ({"to": "192.0.2.1", "from": "198.51.100.50"}, True, False),
    ],
)
def test_only_a_public_address_behind_nat_is_looked_up_in_conntrack(keys, has_nat, asks_conntrack):
    assert (
        "--ctorigdst" in " ".join(chains_for(wanted(**keys), has_nat=has_nat)[OPERATORS])
    ) == asks_conntrack


class TestPlan:
    def test_an_open_connection_leaves_at_the_first_rule(self):
        chains = planned(lay_out(rules_of("[floods]"), IPV4, may_untrack=True, has_nat=True))["mangle"]
        answered = "-m connlabel --label 103 -m conntrack --ctstate ESTABLISHED"
        for hook in ("INLINE-INPUT", "INLINE-FORWARD"):
            assert chains[hook][0] == f"-p tcp {answered} -g {OPERATORS}"

    @pytest.mark.parametrize("has_nat", [False, True])
    def test_the_gateways_own_addresses_are_watched_only_behind_nat(self, has_nat):
        chains = planned(lay_out(rules_of("[floods]"), IPV4, may_untrack=False, has_nat=has_nat))["mangle"]
        assert any("--dst-type LOCAL" in spec for spec in chains["INLINE-INPUT"]) == has_nat

    def test_static_filters_alone_start_no_tracking_and_are_shown_before_they_are_installed(self):
        rules = rules_of("[[filter]]\nprotocol = 'gre'")
        assert not starts_tracking(lay_out(rules, IPV4, may_untrack=True))
        assert f"-p 47 -g {chain_of(static_filters(rules)[0])}" in planned_for(rules).render()

    def test_rules_with_neither_floods_nor_filters_leave_mangle_alone(self):
        assert "mangle" not in planned(lay_out(rules_of("[dns]"), IPV4, may_untrack=True))
