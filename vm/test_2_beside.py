"""The second boot: the service starts by itself, and works beside the usual firewall managers."""

from inline.lab import plan
from vm.machine import answered, ask, assert_limited, run, wait_for, wait_until_active
from vm.test_1_install import BLOCKED


def wait_for_repair():
    wait_for(lambda: "INLINE-DNS" in run("ip6tables-save") and ask("status")["firewall"]["intact"], "chains")


def test_after_a_reboot_it_protects_and_still_blocks(gateway):
    wait_until_active()
    assert_limited(gateway, 10)
    assert answered(gateway, plan.SERVER.v4, source=BLOCKED, count=1) == 0


def test_a_ruleset_that_is_saved_for_boot_loses_inlines_chains():
    run("iptables-save > /etc/iptables.rules")
    wait_for(lambda: "INLINE" not in run("cat /etc/iptables.rules"), "the file to be stripped")
    run("iptables-restore --test /etc/iptables.rules && rm /etc/iptables.rules")


def test_beside_ufw(gateway):
    run("ufw --force enable")
    assert answered(gateway, plan.SERVER.v4, count=1) == 0  # its policy still decides
    run("ufw route allow 53/udp")
    wait_for_repair()
    assert_limited(gateway, 20)
    run("ufw disable")


def test_beside_firewalld(gateway):
    run("systemctl start firewalld")
    run("firewall-cmd --zone=trusted --add-interface=wan && firewall-cmd --zone=trusted --add-interface=lan")
    wait_for_repair()
    assert_limited(gateway, 30)
    run("systemctl stop firewalld")


def test_a_stop_removes_everything():
    run("systemctl stop inline")
    assert "inline" not in run("iptables-save; ip6tables-save; ipset list -name; nft list tables").lower()
