"""`inline firewall`."""

from typing import Annotated

import typer

from inline.cli._common import JsonOption, RulesOption, print_json, required_rules, warn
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
