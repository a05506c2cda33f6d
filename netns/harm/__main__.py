"""Prints how many honest clients each scenario serves, and fails if honest clients fare worse with Inline."""

import argparse
import sys
import time
import traceback

from inline.lab.gateway import Inline
from netns.harm.scenario import TOLERANCE, all_scenarios
from netns.xdp import InlineWithXdp


def chosen_scenarios():
    parser = argparse.ArgumentParser(prog="python -m netns.harm", description=__doc__)
    parser.add_argument("words", nargs="*", help="part of a scenario's name, or of its module's")
    words = parser.parse_args().words
    named = {f"{each.function.__module__.rpartition('.')[2]}.{each.name}": each for each in all_scenarios()}
    if unknown := [word for word in words if not any(word in name for name in named)]:
        parser.error(f"no scenario matches {unknown[0]}; there are {', '.join(named)}")
    return [each for name, each in named.items() if not words or any(word in name for word in words)]


def main():
    scenarios, failures, kind = chosen_scenarios(), [], None
    print(
        "| Kind | Scenario | Without Inline | With it | And XDP |\n|---|---|--:|--:|--:|",
        flush=True,
    )
    for each in scenarios:
        start = time.monotonic()
        try:
            without, *protected = map(each.run, (None, Inline, InlineWithXdp))
        except Exception:
            traceback.print_exc()
            failures.append(f"{each.name} could not be run")
            continue
        if any(each.is_failed(without, served) for served in protected):
            failures.append(f"{each.name} falls more than {TOLERANCE} points short with Inline")
        heading, kind = "" if each.kind is kind else each.kind.value, each.kind
        cells = " | ".join(map(str, (without, *protected)))
        print(f"| {heading} | `{each.name}`: {each.summary} | {cells} |", flush=True)
        print(f"{each.name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
