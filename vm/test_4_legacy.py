"""The fourth boot: the legacy back end, whose modules the unit must load, and then a purge."""

from inline.lab import plan
from vm import director
from vm.machine import answered, assert_limited, run, wait_for, wait_until_active, write_rules
from vm.test_1_install import BLOCKED


def test_with_the_legacy_back_end(gateway):
    wait_until_active()
    run("systemctl stop inline")
    write_rules()
    for tool in ("iptables", "ip6tables"):
        run(f"update-alternatives --set {tool} /usr/sbin/{tool}-legacy")
    # As after a boot with this back end. The other has loaded the module, for its ICMP match.
    wait_for(lambda: "ip6_tables" not in run("modprobe -r ip6_tables; lsmod"), "the module to go")
    run("systemctl start inline")
    assert "INLINE-DNS" in run("ip6tables-legacy-save")
    assert_limited(gateway, 10)
    assert answered(gateway, plan.SERVER.v4, source=BLOCKED, count=1) == 0


def test_as_a_director_with_the_legacy_back_end(gateway):
    director.set_up(gateway)
    director.assert_responses_are_limited(gateway)
    director.assert_queries_are_limited(gateway)
    director.assert_clients_are_no_attack(gateway)
    # The clients of the last boot are still known-good, and would not be challenged.
    director.assert_a_syn_flood_is_stopped(gateway, director.NAT[0], 11)
    director.assert_filters_charge_once_and_other_ports_are_watched(gateway)


def test_a_purge_leaves_nothing_even_after_a_crash():
    run("systemctl kill --signal=KILL inline; systemctl stop inline")
    run("apt-get purge -y inline-gateway")
    assert "inline" not in run("iptables-save; ip6tables-save; ipset list -name; nft list tables").lower()
    assert "inline" not in run("getent passwd; getent group")
    names = "-name inline -o -name 'inline.service*' -o -name 'inline-gateway*' -o -name 'inline.8*'"
    # That cache is man's own, from reading the page.
    assert run(f"find /etc /usr /var /run -xdev -path /var/cache/man -prune -o \\( {names} \\) -print") == ""
