"""`inline firewall`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from inline.cli._common import JsonOption, RulesOption, print_json, required_rules, warn
from inline.errors import InlineError
from inline.kernel.firewall import saved_rulesets
from inline.kernel.firewall.steering import is_inline_queue
from inline.kernel.nfqueue.counters import queue_counters

app = typer.Typer(help="Print or clear Inline's chains and sets.", no_args_is_help=True)


@app.command()
def show(
    rules: RulesOption = None,
    as_json: JsonOption = False,
    planned: Annotated[
        bool, typer.Option("--planned", help="Print what the rules call for, even if it is installed.")
    ] = False,
) -> None:
    """Print the chains in the kernel, with their counters; if there are none, those that `run` would add."""
    from inline.kernel.firewall import show

    shown = None if planned else show.in_kernel()
    if shown is None:
        loaded = required_rules(rules)
        if not loaded.gateway.servers:
            warn("gateway.servers is empty, so these chains only enforce blocks")
        shown = show.planned_for(loaded)
    if as_json:
        print_json(shown.to_json())
    else:
        print(shown.render())


@app.command()
def remove(rules: RulesOption = None) -> None:
    """Take Inline's chains and sets out of the kernel. It needs neither the daemon nor a valid rules file."""
    from inline.kernel.firewall.install import remove_firewall

    print("Removed Inline's chains and sets." if remove_firewall() else "Inline has nothing in the firewall.")
    if any(map(is_inline_queue, queue_counters())):
        warn("Inline is running and will put its chains back within seconds; stop it to keep them out")


@app.command()
def strip(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Default: every such file in /etc. - is a pipe."),
    ] = None,
) -> None:
    """Take Inline's part out of a saved ruleset, which would otherwise not load at boot."""
    faults = []
    for path in files or saved_rulesets.found():
        try:
            if path == Path("-"):
                sys.stdout.buffer.write(saved_rulesets.stripped(sys.stdin.buffer.read()))
            elif saved_rulesets.strip(path):
                print(f"Took Inline's part out of {path}.")
        except OSError as error:
            faults.append(f"{path}: {error.strerror}")
    if faults:
        raise InlineError("\n".join(faults))
