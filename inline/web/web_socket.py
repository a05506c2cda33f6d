"""The socket between the supervisor and the web process.

Commands go down as pickles. Messages come up as lines of JSON, which the supervisor bounds and checks,
because the process that writes them handles hostile input.
"""

import asyncio
import pickle
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from inline.child import LENGTH
from inline.rules.http import RuleDecision
from inline.web.messages import MAX_ITEMS, MAX_TEXT

MAX_MESSAGE_BYTES = 4 << 20
MESSAGE_SECONDS = 0.025  # the least time between two messages
BEAT_SECONDS = 0.25  # and the most

Text = Annotated[str, Field(max_length=MAX_TEXT)]
Number = Annotated[int, Field(ge=0, lt=1 << 53)]


class _Checked(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class BanRequest(_Checked):
    trigger: Text
    from_log: bool
    decision: RuleDecision
    seconds: Number
    address: Text
    host: Text
    method: Text
    path: Text
    agent: Text


class Message(_Checked):
    edition: Number = 0  # how many setups the process has put into effect
    error: Text = ""  # why it cannot start
    offences: list[BanRequest] = Field([], max_length=MAX_ITEMS)
    reports: list[tuple[Literal["ip_passed_challenge", "ip_failed_challenge"], Text, Text]] = Field(
        [], max_length=MAX_ITEMS
    )
    unbans: list[Text] = Field([], max_length=MAX_ITEMS)
    counts: dict[Text, Number] = Field({}, max_length=MAX_ITEMS)  # since the last message
    tables: dict[Text, Number] = Field({}, max_length=MAX_ITEMS)  # entries in use


async def read_command(reader: asyncio.StreamReader) -> Any:
    (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
    return pickle.loads(await reader.readexactly(size))
