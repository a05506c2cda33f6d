"""Statements and nested braces, which a Corefile and named.conf have in common."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from inline.errors import BadInputError


@dataclass
class Statement:
    line: int
    words: list[str] = field(default_factory=list)
    block: "list[Statement] | None" = None

    @property
    def name(self) -> str:
        return self.words[0] if self.words else ""

    @property
    def where(self) -> str:
        return f"line {self.line}: {self.name}"

    def named(self, name: str) -> "Iterator[Statement]":
        return (statement for statement in self.block or () if statement.name == name)


def parse(text: str, tokens: re.Pattern[str]) -> Statement:
    """The whole file as one block. The groups are skip, end, open, close, quoted, unclosed and word."""
    enclosing, line = [Statement(1, block=[])], 1
    current: Statement | None = None
    for token in tokens.finditer(text):
        kind = token.lastgroup
        if kind in ("word", "quoted", "open"):
            if kind == "word" and not token[0].isprintable():
                raise BadInputError(f"line {line}: holds an invisible character; type the line again")
            siblings = enclosing[-1].block
            assert siblings is not None
            if current is None:
                siblings.append(current := Statement(line))
            if kind == "open":
                current.block = []
                enclosing.append(current)
                current = None
            else:
                current.words.append(token[0][1:-1] if kind == "quoted" else token[0])
        elif kind == "close":
            if len(enclosing) == 1:
                raise BadInputError(f"line {line}: this }} closes nothing")
            enclosing.pop()
            current = None
        elif kind == "unclosed":
            raise BadInputError(f"line {line}: a quote, here or above, is never closed")
        elif kind == "end":
            current = None
        line += token[0].count("\n")
    if len(enclosing) > 1:
        raise BadInputError(f"line {enclosing[-1].line}: this {{ is never closed")
    return enclosing[0]
