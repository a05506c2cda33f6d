"""Banjax's YAML as dicts, lists and text.

Values stay as they were written: YAML 1.1 would turn a hash of digits into a number, and
2001:0:0:0:0:0:0:1 into one in base 60.
"""

from collections.abc import Callable
from typing import Any

import yaml

from inline.errors import BadInputError
from inline.text import printable

# Aliases can make a small file stand for an enormous one.
MAX_VALUES = 1_000_000
MAX_CHARACTERS = 16_000_000
MAX_ALIASES = 10_000
MAX_DEPTH = 100
NULL, MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


def read_yaml(text: str, warn: Callable[[str, str], None]) -> dict[str, Any]:
    try:
        _check_size(text)
        documents = list(yaml.compose_all(text, yaml.CSafeLoader))
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise BadInputError(f"{where}not valid YAML: {printable(error.problem or '')}") from None
    except yaml.YAMLError as error:
        raise BadInputError(f"not valid YAML: {printable(str(error).splitlines()[0])}") from None
    if not documents or not isinstance(documents[0], yaml.MappingNode):
        raise BadInputError("is not a YAML mapping of Banjax's keys")
    for later in (each for each in documents[1:] if each.tag != NULL):
        warn(
            f"line {later.start_mark.line + 1}", "not carried over: Banjax reads only the first YAML document"
        )
    return _NodeReader(warn).mapping(documents[0], is_top=True)


def _check_size(text: str) -> None:
    """Add up what the file stands for from the parser's events, before anything is built."""
    values = characters = aliases = 0
    opened: list[tuple[str | None, int, int]] = []  # each anchor, and both counts where it began
    sizes: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.AliasEvent):
            more = sizes.get(event.anchor, (0, 0))
            values, characters, aliases = values + more[0], characters + more[1], aliases + 1
        elif isinstance(event, yaml.ScalarEvent):
            values, characters = values + 1, characters + len(event.value)
            sizes[event.anchor] = 1, len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, *before = opened.pop()
            sizes[anchor] = values - before[0], characters - before[1]
        if len(opened) > MAX_DEPTH:
            raise RecursionError
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            raise BadInputError(f"holds over {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters")
        if aliases > MAX_ALIASES:
            raise BadInputError(f"holds over {MAX_ALIASES:,} aliases")


class _NodeReader:
    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self._warn = warn

    def value(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(member) for member in node.value]
        return None if node.tag == NULL else node.value

    def mapping(self, node: yaml.MappingNode, is_top: bool = False) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, value = str(self.value(key_node)), self.value(value_node)
            if key_node.tag == MERGE:
                for table in value if isinstance(value, list) else [value]:
                    inherited = (table if isinstance(table, dict) else {}) | inherited
                continue
            earlier = own.get(key, value)
            if is_top and isinstance(earlier, dict) and isinstance(value, dict):
                lost = any(value.get(name, was) != was for name, was in earlier.items())
                value = earlier | value
            else:
                lost = earlier != value
            if lost:
                self._warn(f"line {key_node.start_mark.line + 1}: {key}", "is repeated; the later value wins")
            own[key] = value
        return inherited | own
