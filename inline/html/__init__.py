"""Self-contained pages. Each extends `templates/frame.html`, which holds the style and the script.

Templates escape whatever they are given. `templates/parts.html` has the tiles, sections and charts, and
`charts` works out the charts' shapes.
"""

import base64
import hashlib
from functools import cache
from typing import TYPE_CHECKING

from inline import __version__
from inline.html.figures import compact, percent, size
from inline.text import counted
from inline.units import duration_text, time_text

if TYPE_CHECKING:
    from jinja2 import Environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined  # slow, and `figures` does not need it

    loader = PackageLoader(__name__)
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    style, script = (loader.get_source(environment, name)[0] for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(version=__version__, style=style, script=script, script_digest=digest)
    environment.filters.update(
        compact=compact,
        counted=counted,
        duration=duration_text,
        number="{:,}".format,
        percent=percent,
        size=size,
        time=time_text,
    )
    return environment
