"""Writes the man page and the shells' completion, from the commands' own help, under the given folder."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main
from typer.completion import get_completion_script

from inline import __version__
from inline.cli import build_app

COMPLETIONS = {
    "bash": "bash-completion/completions/inline",
    "zsh": "zsh/vendor-completions/_inline",
    "fish": "fish/vendor_completions.d/inline.fish",
}
HEAD = rf""".TH INLINE 8 "" "Inline {__version__}" "System Administration"
.SH NAME
inline \- shield the servers behind a Linux gateway from floods
.SH SYNOPSIS
.B inline
.I command
.RI [ options ]
.SH DESCRIPTION
List what to protect in the rules file, check the host with
.BR "inline doctor" ,
and start the daemon with
.BR "systemctl enable \-\-now inline" .
.SH COMMANDS"""
FOOT = """.SH FILES
.TP
.I /etc/inline/rules.toml
The rules.
.TP
.I /var/lib/inline
The decisions, the history of attacks, the evidence and the control socket.
.TP
.I /usr/share/doc/inline\\-gateway
The manual, and examples for nginx, Prometheus and Grafana.
.SH EXIT STATUS
1 if a check or the host failed, and 2 if a file or an argument is wrong.
"""


def escaped(text: str | None) -> str:
    return "\\&" + " ".join((text or "").split()).replace("\\", r"\e").replace("-", r"\-")


def described(command: Any, path: str) -> Iterator[str]:
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        arguments = [each.name.upper() for each in inner.params if each.param_type_name == "argument"]
        yield from (".SS " + escaped(" ".join((path, name, *arguments))), escaped(inner.help))
        for option in inner.params:
            if option.param_type_name == "option" and not option.hidden:
                value = [] if option.is_flag else [option.metavar or "VALUE"]
                yield from (".TP", ".B " + escaped(" ".join((*option.opts, *value))), escaped(option.help))
        yield from described(inner, f"{path} {name}")


def main(share: Path) -> None:
    commands = described(typer.main.get_command(build_app([])), "inline")
    files = {"man/man8/inline.8": "\n".join((HEAD, *commands, FOOT))}
    for shell, name in COMPLETIONS.items():
        script = get_completion_script(prog_name="inline", complete_var="_INLINE_COMPLETE", shell=shell)
        files[name] = script + "\n"
    for name, text in files.items():
        (share / name).parent.mkdir(parents=True, exist_ok=True)
        (share / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
