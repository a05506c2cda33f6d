"""What the supervisor tells the web process."""

from typing import NamedTuple

from inline.decisions.model import Decision
from inline.web.setup import Setup


class Apply(NamedTuple):
    """The first command, and the one for each reload."""

    setup: Setup


class MirrorDecisions(NamedTuple):
    added: list[Decision]
    removed: list[Decision]


class Listen(NamedTuple):
    """All the decisions have been sent, so requests can be answered."""
