"""The `inline` command. Each module here is one command: a `command` function, or a Typer `app`."""

import gc
import importlib
import io
import os
import pkgutil
import sys
from typing import Annotated

import typer

from inline import __version__
from inline.errors import InlineError
from inline.text import printable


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
    """Shield the DNS and TCP servers behind a Linux gateway from floods."""


def build_app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(callback=_options, no_args_is_help=True, pretty_exceptions_enable=False)
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    # Importing every command would make `inline status` wait for Scapy.
    for name in [name for name in names if [name.rstrip("_")] == arguments[:1]] or names:
        module = importlib.import_module(f"{__name__}.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name.rstrip("_"))
        else:
            app.command(name.rstrip("_"))(module.command)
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
