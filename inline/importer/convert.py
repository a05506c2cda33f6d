"""Tells the three kinds of file apart, and checks what comes out."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import tomlkit

from inline.errors import BadInputError
from inline.importer import banjax, bind, corefile
from inline.importer.banjax_keys import KNOWN
from inline.importer.draft import Draft
from inline.rules.load import parse_rules

LONGEST_INLINE_LIST = 70


class FileKind(NamedTuple):
    name: str
    sign: re.Pattern[str]
    convert: Callable[[str, Draft], None]


FILE_KINDS = (
    FileKind(
        "Banjax",
        re.compile(rf"""(?:^|[{{,])[ \t]*["']?(?:{"|".join(KNOWN)})["']?[ \t]*:""", re.M),
        banjax.convert,
    ),
    FileKind("BIND", re.compile(r"(?<![\w-])rate-limit\s*(?:\{|/[*/]|#)"), bind.convert),
    FileKind("CoreDNS", re.compile(r"(?:^|\{)[ \t]*rrl(?![\w.-])", re.M), corefile.convert),
)


class Conversion(NamedTuple):
    rules: str
    warnings: list[str]


def convert(text: str, name: str) -> Conversion:
    uncommented = re.sub(r"(?m)^[ \t]*(?:#|//).*", "", text)
    kind = next((kind for kind in FILE_KINDS if kind.sign.search(uncommented)), None)
    if kind is None:
        raise BadInputError(
            f"{name}: found no Banjax key, no rrl block of a Corefile and no rate-limit block of BIND"
        )
    draft = Draft()
    try:
        kind.convert(text, draft)
    except BadInputError as error:
        raise BadInputError(f"{name}: {error}") from None
    except RecursionError:
        raise BadInputError(f"{name}: is nested too deeply, or refers to itself") from None
    heading = f"# Converted from {kind.name}. Add the servers to protect as [gateway] servers = [...].\n\n"
    rules = heading + tomlkit.dumps(_laid_out(draft.tables)).strip() + "\n"
    advice = parse_rules(rules, f"the rules made from {name}").all_warnings()
    return Conversion(rules, list(dict.fromkeys(draft.warnings + advice)))


def _laid_out(value: Any) -> Any:
    """Empty parts are left out, and long lists get a line for each member."""
    if isinstance(value, dict):
        parts = {name: _laid_out(part) for name, part in value.items()}
        return {name: part for name, part in parts.items() if part not in ({}, []) or name in ("dns", "http")}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_laid_out(table) for table in value]
    if isinstance(value, list) and len(str(value)) > LONGEST_INLINE_LIST:
        # Parsed in one go, because appending to tomlkit's arrays takes quadratic time.
        members = "".join(f"    {tomlkit.item(_laid_out(member)).as_string()},\n" for member in value)
        return tomlkit.array(f"[\n{members}]")
    if isinstance(value, str) and "\\" in value and "'" not in value and value.isprintable():
        return tomlkit.string(value, literal=True)
    return value
