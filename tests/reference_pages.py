"""Writes docs/rules.md and docs/metrics.md from the declarations in the source: `make docs`."""

import importlib
import json
import pkgutil
import re
from pathlib import Path
from typing import get_args, get_origin

from pydantic_core import PydanticUndefined

import inline
from inline.engine.outcome import REASONS
from inline.metrics import METRICS
from inline.rules import Rules
from inline.rules.dns import Zone
from inline.rules.host import Overrides
from inline.rules.section import Section
from inline.rules.values import Kind

DOCS = Path(__file__).parents[1] / "docs"
RULES_INTRODUCTION = """# Rules

Commands read `--rules FILE`, or else `./rules.toml`, or else `/etc/inline/rules.toml`. `inline check`
validates a file, and `inline check --schema` prints a JSON Schema for editors.

- `-` and `_` are the same in a key. Both spellings of one key is an error.
- A range, such as 0 to 10, is of whole numbers.
- A network, such as `"192.0.2.0/24"`, may also be one address. A host name may be `"*.example.org"` or `"*"`.
- A mode is `"off"`, `"auto"`, `"triggered"` (on now, and then automatic) or `"always"`, or 0 to 3.
- A duration is a number of seconds, or text such as `"15s"`, `"1h30m"` or `"2 days"`. The units are `s`,
  `m` or `min`, `h`, `d`, `w`, `mo` (30 days) and `y` (365 days), or their names. Commands take the same.
- A host's address with a length, such as `192.0.2.10/24`, means its whole subnet. It is refused as a
  likely slip if that is wider than a /8 or an IPv6 /16, or is an IPv6 /32.
- A value is refused if the key allows both of its readings, as it may with `10.000` or `"6M"`.
- A file may be UTF-8, UTF-16 or UTF-32, with any line ending, up to 16 MiB.
- `inline reload` cannot change a key marked ↻; restart for those.

`make docs` writes this page from the source.
"""
METRICS_INTRODUCTION = """# Metrics and reasons

With a `[metrics]` table, Prometheus can scrape `/metrics`. No label takes its value from traffic.
`deploy/` has alert rules and a Grafana dashboard. `make docs` writes this page from the source.
"""
REASONS_INTRODUCTION = """A slip or a drop has one of these, in metrics, `why` and replay. The kernel may also
drop an `unfinished_fragment`, and without `gateway.fail_open` a packet that is `unjudged`."""
# An error says what is allowed in full. The page says that once, in its introduction, and then uses these.
SHORTER = {
    r"a whole number from ": "",
    r"whole seconds": "seconds",
    r"one of 0 or .*": "a mode",
    r"(an address or a network|a host name|an address and a port|the path of a URL), such as .*": r"\1",
    r"an address or a network": "a network",
    r"the path of a URL": "a URL path",
    r"a regular expression in RE2's syntax": "an RE2 regex",
    r"a list; each an? (network|host name|URL path)$": r"a list of \1s",
    r"^one of | in quotes": "",
}


def parts_of(annotation):
    yield annotation
    for argument in get_args(annotation):
        yield from parts_of(argument)


def table_in(field):
    classes = (each for each in parts_of(field.annotation) if isinstance(each, type) and not get_args(each))
    return next((each for each in classes if issubclass(each, Section)), None)


def allowed(field):
    parts = [*field.metadata, *parts_of(field.annotation)]
    kinds = [part.allowed.split(", as a number")[0] for part in parts if isinstance(part, Kind)]
    origins = {get_origin(part) for part in parts}
    shape = "a table; each value " if dict in origins else ""
    words = (
        shape
        + ("a list; each " if tuple in origins and not field.metadata else "")
        + (kinds[-1] if kinds else "text")
    )
    for pattern, shorter in SHORTER.items():
        words = re.sub(pattern, shorter, words)
    return words


def default(table, name, field):
    if field.default is PydanticUndefined and not field.default_factory:
        return "required"
    value = table.model_construct().model_dump(mode="json", include={name})[field.alias or name]
    return "" if value in (None, "", [], {}) else f"`{json.dumps(value)}`"


def row(*cells):
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"


def describe(table, path="", heading="The top level", meaning="", described=None):
    described = {} if described is None else described
    yield f"\n## {heading}\n\n{meaning}".rstrip() + "\n"
    if described.setdefault(table, heading) != heading:
        yield f"The keys are those of {described[table]}."
        return
    keys = {name: field for name, field in table.model_fields.items() if not table_in(field)}
    if table is Zone:
        yield "Any key of `[dns]` from `report_only` to `surge_action`, and:\n"
        keys = {"names": keys["names"]}
    if issubclass(table, Overrides):
        shared = ", ".join(f"`{name}`" for name in sorted(table.shared))
        yield "Any key of that table" + (f" but {shared}." if shared else ".")
        return
    if keys:
        yield "| Key | Default | Meaning | Allowed |\n|---|---|---|---|"
    for name, field in keys.items():
        mark = " ↻" if field.json_schema_extra else ""
        yield row(
            f"`{field.alias or name}`{mark}", default(table, name, field), field.description, allowed(field)
        )
    for name, field in table.model_fields.items():
        if inner := table_in(field):
            origins = {get_origin(part) for part in parts_of(field.annotation)}
            where = f"{path}{name}" + ('."HOST"' if dict in origins else "")
            title = f"`[[{where}]]`" if tuple in origins else f"`[{where}]`"
            yield from describe(inner, f"{where}.", title, field.description, described)


def rules_page():
    return RULES_INTRODUCTION + "\n".join(describe(Rules)) + "\n"


def metrics_page():
    for module in pkgutil.walk_packages(inline.__path__, "inline."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    lines = ["", "## Metrics", "", "| Name | Labels | Meaning |", "|---|---|---|"]
    for name, metric in sorted(METRICS.items()):
        lines.append(row(f"`{name}`", ", ".join(metric.labels), metric.meaning))
    lines += ["", "## Reasons", "", REASONS_INTRODUCTION, ""]
    lines += ["| Reason | Key that governs it | Meaning |", "|---|---|---|"]
    for name, reason in sorted(REASONS.items()):
        lines.append(row(f"`{name}`", reason.rule and f"`{reason.rule}`", reason.meaning))
    return METRICS_INTRODUCTION + "\n".join(lines) + "\n"


PAGES = {"rules.md": rules_page, "metrics.md": metrics_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8")
