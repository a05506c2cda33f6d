"""What a release wrote, or read, still opens whole. The files in stored/ never change.

Formats with a version of their own have their files beside the tests of their reader; see docs/developing.md.
"""

import json
from pathlib import Path

import pytest

from inline.decisions.kafka.messages import read_record, write_record
from inline.decisions.lists.reader import read_list
from inline.decisions.model import Decision, DecisionType
from inline.rules import load_rules

STORED = Path(__file__).with_name("stored")
WRITTEN_AT = 1_798_758_800


def of_each_release(pattern):
    paths = sorted(STORED.glob(f"*/{pattern}"))
    assert {path.parent.name for path in paths} == {path.stem for path in STORED.parent.glob("*.txt")}
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(STORED)))


@of_each_release("*.toml")
def test_rules_have_the_values_that_their_release_read(path):
    read = load_rules(path).model_dump(mode="json", exclude_unset=True)
    assert read == json.loads(path.with_suffix(".json").read_text())


@of_each_release("export.json")
def test_an_export_is_imported_whole(path):
    template = Decision.make("::", DecisionType.BLOCK, now=WRITTEN_AT, seconds=60, origin="import")
    found = read_list(path.read_text(), path.name, template)
    assert (found.faults, [each.to_json() for each in found.decisions]) == ([], json.loads(path.read_text()))


@of_each_release("kafka.jsonl")
def test_a_decision_from_an_older_gateway_is_read_whole(path):
    for message in path.read_bytes().splitlines():
        _, again = write_record(read_record(message, WRITTEN_AT), "edge2")
        assert json.loads(again) == json.loads(message)
