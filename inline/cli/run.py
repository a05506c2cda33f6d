"""`inline run`."""

import os
import signal
from typing import Annotated

import typer

from inline.cli._common import Parser, ParserOption, RulesOption, rules_path, server_network
from inline.cli._control import ConfirmOption, trial_seconds


def command(
    rules: RulesOption = None,
    server: Annotated[
        list[str] | None,
        typer.Option(metavar="NET", help="Protect this, in place of gateway.servers. Can be repeated."),
    ] = None,
    report_only: Annotated[
        bool, typer.Option("--report-only", help="Count, and let everything pass, whatever the rules say.")
    ] = False,
    parser: ParserOption = Parser.FAST,
    confirm: ConfirmOption = None,
) -> None:
    """Install the chains and judge traffic. SIGTERM removes them; SIGHUP reloads the rules."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    from inline.daemon import restart

    old = restart.find_old_daemon(os.environ)
    with restart.reporting_to(old):
        from inline.daemon.reload import Overrides, load_rules_file

        overrides = Overrides(tuple(map(server_network, server or ())), report_only)
        loaded, seconds = load_rules_file(rules_path(rules), overrides), trial_seconds(confirm)
        from inline.daemon.supervisor import run_daemon
    run_daemon(loaded, overrides, parser.value, seconds, old)
