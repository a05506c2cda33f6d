"""From a file to `Rules`."""

import re
from pathlib import Path

import tomli
from pydantic import ValidationError

from inline.errors import BadInputError
from inline.rules.faults import describe
from inline.rules.root import Rules
from inline.text import printable, read_text

USUAL_PLACES = (Path("rules.toml"), Path("/etc/inline/rules.toml"))
MAX_MIB = 16
MAY_HOLD_A_SECRET = re.compile("secret|password|://")


def find_rules(given: Path | None) -> Path | None:
    return given or next((place for place in USUAL_PLACES if place.exists()), None)


def load_rules(path: Path) -> Rules:
    return parse_rules(read_text(path, limit_mib=MAX_MIB), str(path))


def parse_rules(text: str, source: str = "rules") -> Rules:
    try:
        return Rules.model_validate(tomli.loads(text))
    except tomli.TOMLDecodeError as error:
        line = printable(text.split("\n", error.lineno)[error.lineno - 1].strip(), 80)
        shown = f": {line}" if line and not MAY_HOLD_A_SECRET.search(line) else ""
        raise BadInputError(
            f"{source}: line {error.lineno}, column {error.colno}: not valid TOML"
            f" ({printable(error.msg)}){shown}"
        ) from None
    except ValidationError as error:
        raise BadInputError(describe(error, Rules, source)) from None
    except RecursionError:
        raise BadInputError(f"{source}: lists or tables are nested too deeply") from None
    except ValueError:
        raise BadInputError(f"{source}: holds a number with thousands of digits") from None
