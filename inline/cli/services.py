"""`inline services`."""

from inline.cli._common import JsonOption, RulesOption, print_json
from inline.cli._control import ask_daemon
from inline.columns import columns

HEADINGS = ("ADDRESS", "PROTOCOL", "PORT", "USUAL/S", "NOW/S", "ANSWERED", "STATE")


def command(rules: RulesOption = None, as_json: JsonOption = False) -> None:
    """List the services that Inline has learned: what each is asked, and what it does with that."""
    services = ask_daemon(rules, "services")["services"]
    if as_json:
        print_json(services)
        return
    rows = [list((each | {"port": str(each["port"] or "-")}).values()) for each in services]
    print(*columns(HEADINGS, rows) or ["No service has had traffic yet."], sep="\n")
