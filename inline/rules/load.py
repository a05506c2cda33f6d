"""From a file to `Rules`."""

import unicodedata
from pathlib import Path

import tomli
from pydantic import ValidationError

from inline.errors import BadInputError
from inline.rules.faults import describe, listed
from inline.rules.root import Rules
from inline.rules.values import parse_float
from inline.text import printable, read_text

USUAL_PLACES = (Path("rules.toml"), Path("/etc/inline/rules.toml"))
MAX_MIB = 16


def find_rules(given: Path | None) -> Path | None:
    return given or next((place for place in USUAL_PLACES if place.exists()), None)


def read_rules_text(path: Path) -> str:
    return read_text(path, limit_mib=MAX_MIB)


def load_rules(path: Path) -> Rules:
    return parse_rules(read_rules_text(path), str(path))


def parse_rules(text: str, source: str = "rules") -> Rules:
    try:
        document = tomli.loads(text, parse_float=parse_float)
        rules = Rules.model_validate(document)
    except tomli.TOMLDecodeError as error:
        # The line is not quoted, since nothing tells whether it is a part of a secret.
        where = f"line {error.lineno}, column {error.colno}"
        raise BadInputError(f"{source}: {where}: not valid TOML ({_cause(error)})") from None
    except ValidationError as error:
        raise BadInputError(describe(error, Rules, source, document)) from None
    except RecursionError:
        raise BadInputError(f"{source}: lists or tables are nested too deeply") from None
    except ValueError:
        raise BadInputError(f"{source}: holds a number with thousands of digits") from None
    check_hosts(rules, source)
    return rules


def check_hosts(rules: Rules, source: str) -> None:
    if faults := list(rules.host_faults()):
        raise BadInputError(listed(faults, len(faults), source))


def _cause(error: tomli.TOMLDecodeError) -> str:
    """Text from a web page has quotes and spaces that look like the plain ones."""
    char = error.doc[error.pos : error.pos + 1]
    if char.isascii() or char.isalpha():
        return printable(error.msg)
    return f"it has a {unicodedata.name(char, 'strange character').lower()}"
