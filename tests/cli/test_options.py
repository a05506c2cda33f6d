"""What holds for every command."""

import pkgutil

import pytest
import typer.main
from typer.testing import CliRunner

import inline.cli
from inline.cli import build_app
from inline.errors import BadInputError


def options_of_one_value(command, path=()):
    for parameter in command.params:
        if parameter.param_type_name == "option" and not (parameter.multiple or parameter.is_flag):
            yield path, parameter.opts[0]
    for name, inner in getattr(command, "commands", {}).items():
        yield from options_of_one_value(inner, (*path, name))


def test_no_option_takes_the_last_of_two_values():
    root = typer.main.get_command(build_app([]))
    found = list(options_of_one_value(root))
    assert (("filters", "add"), "--from") in found
    for path, option in found:
        with pytest.raises(BadInputError, match=f"{option} is given 2 times"):
            root.main([*path, option, "1", f"{option}=2"], standalone_mode=False)


def test_help_lists_every_command_under_a_heading():
    shown = CliRunner().invoke(build_app([]), ["--help"]).stdout
    modules = [each.name for each in pkgutil.iter_modules(inline.cli.__path__) if each.name[0] != "_"]
    assert [name for name in modules if f"│ {name.rstrip('_')} " not in shown] == []
    assert shown.index("Set up") < shown.index("Protect") < shown.index("Step in")
