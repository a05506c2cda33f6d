"""`inline reload`."""

from inline.cli._common import JsonOption, RulesOption, print_json, warn
from inline.cli._control import ConfirmOption, ask_daemon, trial_seconds
from inline.units import duration_text


def command(rules: RulesOption = None, confirm: ConfirmOption = None, as_json: JsonOption = False) -> None:
    """Apply the rules file to the running daemon: all of it, or nothing."""
    file = str(rules.absolute()) if rules else None
    result = ask_daemon(rules, "reload", file=file, confirm=trial_seconds(confirm))
    if as_json:
        print_json(result)
        return
    for warning in result["warnings"]:
        warn(warning)
    before = result["previous_version"]
    change = "unchanged" if before == result["version"] else f"was {before}"
    print(f"Reloaded {result['file']}: rules {result['version']} ({change}).")
    if (left := result["confirm_within_seconds"]) is not None:
        print(f"This will be undone in {duration_text(left)}, unless you run `inline confirm`.")
