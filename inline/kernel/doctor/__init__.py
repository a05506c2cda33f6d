"""Checks of the host, each with the fix for what it finds. None of them changes the host."""

from collections.abc import Callable, Iterator
from typing import Any

from inline.errors import InlineError
from inline.kernel.doctor.findings import Finding, fail
from inline.kernel.doctor.host import back_end, kernel, privileges, queues, tools
from inline.kernel.doctor.network import arrival, conntrack, forwarding, load_balancer, other_firewalls
from inline.kernel.doctor.xdp import fast_path, xdp
from inline.rules import Rules

Check = Callable[[Rules], Iterator[Finding]]


def examine(rules: Rules, status: dict[str, Any] | None = None) -> list[tuple[str, Finding]]:
    """Each finding, with the name of its check. `status` is the daemon's, if it is running."""
    findings = _run(rules, privileges, tools)
    if any(finding.status == "fail" for _, finding in findings):
        # The checks that read the firewall would only fail for the same reason.
        return findings + _run(rules, forwarding)
    findings += _run(
        rules, back_end, kernel, queues, forwarding, load_balancer, arrival, conntrack, other_firewalls
    )
    for check in (fast_path, xdp):
        findings += [(check.__name__, each) for each in check(rules, (status or {}).get(check.__name__))]
    return findings


def _run(rules: Rules, *checks: Check) -> list[tuple[str, Finding]]:
    findings = []
    for check in checks:
        try:
            found = list(check(rules))
        except (InlineError, OSError) as error:
            found = [fail(f"could not be checked: {error}", "mend that, and run this again")]
        findings += [(check.__name__, finding) for finding in found]
    return findings
