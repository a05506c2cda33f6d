"""The files that commands write. What one replaces is kept, and secrets stay as private as they were."""

import filecmp
import os
import re
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path

from inline.capture.writer import STANDARD_OUTPUT, OutputFile
from inline.cli._common import warn
from inline.errors import BadInputError
from inline.files import write_atomically
from inline.rules import Rules, load_rules, parse_rules

MAX_COPIES = 10
OTHERS = stat.S_IRWXO
GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def keep_copy(path: Path) -> None:
    """Call before a file is written over. The copies are numbered as by `cp --backup=numbered`."""
    try:
        if path == STANDARD_OUTPUT or not has_content(path):
            return
        real = path.resolve()
        copies = _copies_of(real)
        copy = next((each for each in copies.values() if _is_same(real, each)), None)
        if copy is None:
            copy = real.with_name(f"{real.name}.~{max(copies, default=0) + 1}~")
            _copy_privately(real, copy)
            # The first stays, since it may be the only one that no command wrote.
            for number in sorted(copies)[1 : 2 - MAX_COPIES]:
                copies[number].unlink()
        warn(f"{path} is replaced; what it held is in {copy.name}")
    except OSError as error:
        raise BadInputError(f"{path}: cannot be written, as no copy can be kept: {error.strerror}") from None


def _is_same(path: Path, copy: Path) -> bool:
    return os.access(copy, os.R_OK) and filecmp.cmp(path, copy, shallow=False)


def _copies_of(path: Path) -> dict[int, Path]:
    numbered = re.compile(rf"{re.escape(path.name)}\.~(\d+)~", re.ASCII)
    return {int(found[1]): each for each in path.parent.iterdir() if (found := numbered.fullmatch(each.name))}


def _copy_privately(path: Path, copy: Path) -> None:
    copy.touch(0o600, exist_ok=False)
    try:
        shutil.copyfile(path, copy)
    except OSError:
        copy.unlink()
        raise


def write_output(path: Path, text: str) -> None:
    keep_copy(path)
    with OutputFile(path) as file:
        file.append(text.encode(errors="replace"))


def write_rules_file(path: Path | None, text: str, source: Path | None) -> None:
    """To standard output if there is no path. The text may hold whatever secrets its source does."""
    if path is None or path == STANDARD_OUTPUT:
        hide_like(source)
        sys.stdout.buffer.write(text.encode())  # TOML is UTF-8, whatever the locale
        sys.stdout.flush()
        return
    _check_report_only(path, parse_rules(text))
    keep_copy(path)
    try:
        with path.open("ab") as file:
            hide_like(source, file.fileno())
            if path.is_file():
                write_atomically(path.resolve(), text.encode())
            else:
                file.write(text.encode())
    except OSError as error:
        raise BadInputError(f"{path}: cannot be written: {error.strerror}") from None


def hide_like(source: Path | None, descriptor: int | None = None) -> None:
    """Whoever may not read the source may not read this file either, which by default is standard output."""
    with suppress(OSError):
        descriptor = sys.stdout.fileno() if descriptor is None else descriptor
        own, model = os.fstat(descriptor), source and source.stat()
        if model and stat.S_ISREG(own.st_mode) and not model.st_mode & stat.S_IROTH:
            is_shared = model.st_mode & stat.S_IRGRP and model.st_gid == own.st_gid
            os.fchmod(descriptor, own.st_mode & ~(OTHERS if is_shared else GROUP_AND_OTHERS))


def _check_report_only(path: Path, new: Rules) -> None:
    try:
        old = load_rules(path) if has_content(path) else Rules()
    except BadInputError:
        return  # it holds no rules that could be in force
    switched = set(old.tables_that_only_report()) - set(new.tables_that_only_report())
    hosts = set(old.hosts_with(report_only=True)) - set(new.hosts_with(report_only=True))
    if any(getattr(new, name) for name in switched) or (hosts and not new.report_only):
        raise BadInputError(
            f"{path}: has report_only on, and the new rules would drop packets; nothing was changed."
            " Switch it off there first, or choose another name"
        )
