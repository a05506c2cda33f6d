"""`inline doctor`."""

from contextlib import suppress

import typer

from inline.cli._common import JsonOption, RulesOption, optional_rules, out, print_json
from inline.cli._control import ask_daemon
from inline.errors import InlineError
from inline.text import printable

STYLES = {"ok": "green", "warning": "yellow", "fail": "bold red"}
LONGEST_LINE = 600


def command(rules: RulesOption = None, as_json: JsonOption = False) -> None:
    """Check that this host can run Inline, and give the fix for each fault. It changes nothing."""
    from inline.kernel.doctor import examine

    checked, status = optional_rules(rules), None
    with suppress(InlineError):
        status = ask_daemon(rules, "status")
    findings = examine(checked, status)
    healthy = all(finding.status != "fail" for _, finding in findings)
    if as_json:
        checks = [{"check": check, **finding._asdict()} for check, finding in findings]
        print_json({"ok": healthy, "checks": checks})
    else:
        for check, finding in findings:
            out.print(f"{finding.status:<8}", style=STYLES[finding.status], end="")
            out.print(f"{check.replace('_', ' ')}: {printable(finding.detail, LONGEST_LINE)}")
            if finding.fix:
                out.print(f"{'':<8}fix: {finding.fix}")
    if not healthy:
        raise typer.Exit(1)
