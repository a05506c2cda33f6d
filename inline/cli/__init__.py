"""The `inline` command. Each name in `HEADINGS` is a module with a `command` function or a Typer `app`."""

import gc
import importlib
import io
import keyword
import os
import sys
from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from inline import __version__
from inline.errors import BadInputError, InlineError
from inline.text import printable
from inline.times import THOUSANDS

HEADINGS = {
    "Set up": ("check", "doctor", "import", "tune", "password", "notify"),
    "Protect": ("run", "reload", "confirm", "restart"),
    "See what happens": ("status", "top", "attacks", "services", "why", "firewall"),
    "Step in": ("decisions", "filters", "challenge"),
    "Try it without a gateway": ("replay", "explain", "lab"),
}
HEADING_OF = {name: heading for heading, names in HEADINGS.items() for name in names}


def _print_version(wanted: bool) -> None:
    if wanted:
        from inline.wire import packet

        build = "not compiled" if packet.__file__.endswith(".py") else "compiled"
        print(f"inline {__version__} ({build})")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Shield the servers behind a Linux gateway from floods of packets, DNS queries and web requests.

    To begin, list your servers in rules.toml, and then run `doctor` and `run --report-only`.
    """


class _StrictOptions:
    """Left to itself, the parser takes the last of `--from A --from B`, and `--limit 10.000` for ten."""

    def parse_args(self: Any, context: Any, arguments: list[str]) -> Any:
        written, _, given = self.make_parser(context).parse_args(list(arguments))
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or option.is_flag or context.resilient_parsing):
                raise BadInputError(f"{option.opts[0]} is given {count} times, and takes one value")
        rest = super().parse_args(context, arguments)  # type: ignore[misc]
        for option in given:
            text, value = str(written.get(option.name)), context.params.get(option.name)
            if type(value) is int and THOUSANDS.fullmatch(text):
                raise BadInputError(
                    f"{option.opts[0]} {text}: could be {value} or {value}000; write one of those"
                )
        return rest


class _Command(_StrictOptions, TyperCommand):
    pass


class _Group(_StrictOptions, TyperGroup):
    def list_commands(self, context: Any) -> list[str]:
        """In the order of `HEADINGS`, where Typer would put every group after every plain command."""
        names = super().list_commands(context)
        return names if context.parent else [name for name in HEADING_OF if name in names]


def build_app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(cls=_Group, callback=_options, no_args_is_help=True, pretty_exceptions_enable=False)
    # Importing every command would make `inline status` wait for Scapy.
    for name in [name for name in HEADING_OF if [name] == arguments[:1]] or HEADING_OF:
        module = importlib.import_module(f"{__name__}.{name}{'_' * keyword.iskeyword(name)}")
        if hasattr(module, "app"):
            for command in module.app.registered_commands:
                command.cls = _Command
            app.add_typer(module.app, name=name, cls=_Group, rich_help_panel=HEADING_OF[name])
        else:
            app.command(name, cls=_Command, rich_help_panel=HEADING_OF[name])(module.command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that cannot show some reason or name
    try:
        # Imports make little garbage, and looking for it, also at exit, takes a seventh of a command's time.
        gc.disable()
        app = build_app(sys.argv[1:])
        gc.freeze()
        gc.enable()
        app(prog_name="inline")
    except InlineError as error:
        for line in str(error).split("\n"):
            print(f"error: {printable(line, len(line))}", file=sys.stderr)
        sys.exit(error.exit_code)
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
