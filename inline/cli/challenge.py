"""`inline challenge`."""

from typing import Annotated
from urllib.parse import urlsplit

import typer

from inline.cli._common import JsonOption, RulesOption, print_json, warn
from inline.cli._decisions import DurationOption, ReasonOption, announce, open_editor, template_of
from inline.decisions.editor import Selection
from inline.decisions.model import DecisionType
from inline.errors import BadInputError, InlineError
from inline.text import printable
from inline.units import time_text
from inline.web.floods import EVERYONE, SITE_CHALLENGE


def command(
    site: Annotated[str, typer.Argument(metavar="SITE", help="One host, such as www.example.org.")],
    duration: DurationOption = "1h",
    reason: ReasonOption = "",
    off: Annotated[bool, typer.Option("--off", help="End it now.")] = False,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Challenge a site's new visitors for a time, with no edit of the rules."""
    named = urlsplit(site).netloc if "://" in site else site
    if "*" in named or not named.strip():
        raise BadInputError(f'"{printable(site, 60)}" is not the name of one host, such as www.example.org')
    template = template_of(DecisionType.CHALLENGE, duration, SITE_CHALLENGE, reason, named)
    editor = open_editor(rules)
    if not (http := editor.rules.http):
        raise BadInputError("only the web gate can challenge a site, and the rules have no [http]")
    # A flood would otherwise move to the site's other names.
    names = next((each.names for each in http.site if template.site in each.names), (template.site,))
    hosts = [name for name in names if "*" not in name]
    if off:
        outcomes = [editor.delete(Selection(origin=SITE_CHALLENGE, site=host)) for host in hosts]
    else:
        wanted = [template._replace(address=each, site=host) for host in hosts for each in EVERYONE.values()]
        outcomes = [editor.add(wanted)]
    for outcome in outcomes:
        announce(editor, outcome)
    if off and not any(outcome.removed for outcome in outcomes):
        raise InlineError(f"`inline challenge` is not in force on {template.site}")
    if not off and editor.rules.only_reports(http):
        warn("report_only is on, so the gate counts these challenges and lets everyone pass")
    until = None if off else time_text(template.expires)
    if as_json:
        print_json({"sites": hosts, "until": until})
    else:
        print(f"Challenging {', '.join(hosts)} until {until}." if until else f"Ended for {', '.join(hosts)}.")
