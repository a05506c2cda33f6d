"""`inline check`."""

from typing import Annotated

import typer

from inline.cli._common import JsonOption, RulesOption, print_json, rules_path, warn
from inline.engine.guards import GUARDS
from inline.errors import BadInputError
from inline.rules import load_rules
from inline.rules.schema import json_schema

OPTIONAL_TABLES = (*GUARDS, "filter", "xdp", "http", "kafka", "metrics", "notify")


def command(
    rules: RulesOption = None,
    as_json: JsonOption = False,
    schema: Annotated[bool, typer.Option("--schema", help="Print a JSON Schema for editors.")] = False,
) -> None:
    """Validate a rules file, and change nothing."""
    if schema:
        print_json(json_schema())
        return
    path = rules_path(rules)
    try:
        loaded = load_rules(path)
    except BadInputError as error:
        if as_json:
            faults = str(error).splitlines()
            print_json({"file": str(path), "valid": False, "on": [], "errors": faults, "warnings": []})
        raise
    on = [name for name in OPTIONAL_TABLES if getattr(loaded, name)]
    warnings = loaded.all_warnings()
    if not loaded.gateway.servers:
        warnings.append("gateway.servers is empty, so `inline run` will not start without --server")
    if as_json:
        print_json({"file": str(path), "valid": True, "on": on, "errors": [], "warnings": warnings})
        return
    for warning in warnings:
        warn(f"{path}: {warning}")
    print(f"{path} is valid. On: {', '.join(on) or 'decisions only'}.")
    # A `report_only` below a table's header is that table's alone, which is easy to overlook.
    hosts = [f'host "{name}"' for name in loaded.hosts_with(report_only=True)]
    if reporting := loaded.tables_that_only_report() + hosts:
        print(f"Report-only: {', '.join(reporting)}.")
