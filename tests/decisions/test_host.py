import pytest

from inline.decisions.host import own_addresses, ssh_client
from inline.decisions.needed_hosts import dependencies
from inline.decisions.prefix import Prefix
from inline.rules import Rules


def test_loopback_is_among_the_hosts_addresses():
    assert Prefix.parse("127.0.0.1") in own_addresses()


@pytest.mark.parametrize(
    ("environment", "client"),
    [
        ({"SSH_CONNECTION": "203.0.113.7 50000 192.0.2.1 22"}, "203.0.113.7"),
        ({"SSH_CLIENT": "::ffff:203.0.113.7 50000 22"}, "203.0.113.7"),
        ({"SSH_CONNECTION": "fe80::1%eth0 50000 fe80::2%eth0 22"}, "fe80::1"),
        ({"SSH_CONNECTION": "junk"}, "None"),
        ({}, "None"),
    ],
)
def test_the_ssh_client_is_read_from_the_environment(tmp_path, environment, client):
    assert str(ssh_client(environment, tmp_path)) == client


@pytest.mark.parametrize(("top", "client"), [("sshd-session", "203.0.113.7"), ("cron", "None")])
def test_the_ssh_client_is_found_behind_sudo(tmp_path, top, client):
    shell = "HOME=/\0SSH_CONNECTION=203.0.113.7 50000 192.0.2.1 22\0"
    family = [("self", "inline", 30, ""), (30, "sudo", 20, ""), (20, "a) b (sh", 10, shell), (10, top, 0, "")]
    for pid, name, parent, environment in family:
        (folder := tmp_path / str(pid)).mkdir()
        (folder / "stat").write_text(f"{pid} ({name}) S {parent} 1 1")
        (folder / "comm").write_text(f"{name}\n")
        (folder / "environ").write_text(environment)
    assert str(ssh_client({}, tmp_path)) == client


def test_routing_peers_are_among_the_hosts_that_the_gateway_needs(tmp_path):
    (tmp_path / "etc/frr").mkdir(parents=True)
    (tmp_path / "etc/frr/frr.conf").write_text(
        " neighbor 192.0.2.9 remote-as 64500\n neighbor edge peer-group\n"
    )
    (tmp_path / "etc/bird.conf").write_text("\tneighbor 2001:db8::9 as 64500;\n neighbor 1st as 1;")
    found = dependencies(Rules(), look_up=False, root=tmp_path)
    assert sorted(map(str, found)) == ["192.0.2.9", "2001:db8::9"]
