"""Self-contained pages. Each extends `templates/frame.html`, which holds the style and the script.

Templates escape whatever they are given. `templates/parts.html` has the tiles, sections and charts, and
`charts` works out the charts' shapes.
"""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from inline import __version__
from inline.html.figures import compact, percent, size
from inline.text import counted, printable
from inline.units import duration_text, time_text

if TYPE_CHECKING:
    from jinja2 import Environment


def render(template: str, *, scripts: tuple[str, ...] = ("page.js",), **values: object) -> str:
    style, script = _joined(("page.css",)), _joined(scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        _environment().get_template(template).render(values, style=style, script=script, script_digest=digest)
    )


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("." if text and not text.endswith(".") else "")


@cache
def _joined(names: tuple[str, ...]) -> str:
    return "".join((files(__name__) / "templates" / name).read_text("utf-8") for name in names)


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined  # slow, and `figures` does not need it

    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(version=__version__)
    environment.filters.update(
        compact=compact,
        counted=counted,
        duration=duration_text,
        number="{:,}".format,
        percent=percent,
        printable=printable,
        sentence=_sentence,
        size=size,
        time=time_text,
    )
    return environment
