import errno
import os
from types import SimpleNamespace

from inline.daemon.xdp import FastPath
from inline.kernel.doctor.network import conntrack_room
from inline.kernel.doctor.xdp import xdp
from inline.kernel.xdp import links
from inline.rules import parse_rules


def test_a_crowded_conntrack_table_gets_a_larger_size():
    assert conntrack_room(700, 1000).status == "ok"
    assert conntrack_room(750, 1000) == (
        "warning",
        "750 of 1,000 entries are in use",
        "sysctl -w net.netfilter.nf_conntrack_max=4000",
    )


def test_a_fall_back_to_generic_mode_is_a_warning_with_the_drivers_reason(monkeypatch):
    """The lab has only veths, which never try driver mode."""

    def attach(_index, _hook, mode):
        if mode == links.DRIVER_MODE:
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        return -1

    monkeypatch.setattr(links, "find_interface", lambda _: links.Interface(2, tuple(links.MODES), False))
    service = FastPath()
    rules = service._rules = parse_rules('xdp.interfaces = ["eth0"]')
    service.links.fit(SimpleNamespace(attach=attach), ["eth0"])
    [finding] = xdp(rules, service.xdp_status())
    assert finding.status == "warning" and "MTU" in finding.fix
    assert finding.detail.endswith("slower: its driver refused the program: Operation not supported")
