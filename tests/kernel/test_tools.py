import pytest

from inline.errors import InlineError
from inline.kernel import tools


@pytest.mark.parametrize(
    ("tool", "complaint", "told"),
    [
        ("ipset", "ipset v7.17: Kernel error received: Operation not permitted\n", "needs root"),
        (
            "iptables-restore",
            "Warning: Extension NFQUEUE revision 0 not supported, missing kernel module?\nline 9: failed\n",
            "no `NFQUEUE` extension here; install the kernel's netfilter modules (xt_NFQUEUE; on RHEL,",
        ),
        (
            "ip6tables-restore",
            "ip6tables-restore v1.8.9 (legacy): ip6tables-restore: unable to initialize table 'security'\n",
            "load the ip6table_security module",
        ),
        ("iptables-save", "Failed to initialize nft: Protocol not supported\n", "kernel does not support"),
        ("ipset", "new\n\x1b[2Jfault\n", r"ipset failed: new \x1b[2Jfault"),
    ],
)
def test_a_complaint_becomes_one_line_that_names_the_cause(tool, complaint, told):
    line = tools.diagnose(tool, complaint)
    assert told in line
    assert line.isprintable()


def test_a_missing_tool_names_its_package(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(tools, "SYSTEM_FOLDERS", ())
    with pytest.raises(InlineError, match="ip6tables-save is not installed; install the iptables package"):
        tools.run("ip6tables-save")


def test_a_tool_that_hangs_is_given_up_on(monkeypatch):
    monkeypatch.setattr(tools, "TIMEOUT_SECONDS", 0.05)
    with pytest.raises(InlineError, match="sleep did not finish"):
        tools.run("sleep", "30")
