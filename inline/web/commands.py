"""What the supervisor tells the web process."""

from typing import NamedTuple

from inline.decisions.model import Decision


class Configure(NamedTuple):
    """The first command, and the one for each reload."""

    setup: bytes  # a pickle of its own, so that the web process can leave the reading of it to a thread


class MirrorDecisions(NamedTuple):
    added: list[Decision]
    removed: list[Decision]


class Listen(NamedTuple):
    """All the decisions have been sent, so requests can be answered."""
