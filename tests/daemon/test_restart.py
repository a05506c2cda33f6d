"""What one version of the daemon tells the next."""

import pytest

from inline.child import Predecessor
from inline.daemon.restart import VARIABLE, Inheritance
from inline.errors import InlineError

VERSION_1 = """{"version": 1, "state_dir": "/var/lib/inline", "metrics_listen": "127.0.0.1:9153",
    "queues": {"5300": 11}, "children": {"dns-0": [4242, [12, 13, 14]]},
    "saved_at": 7.5, "is_rehearsal": false}"""
MEANING = Inheritance(
    "/var/lib/inline", "127.0.0.1:9153", {5300: 11}, {"dns-0": Predecessor(4242, [12, 13, 14])}, 7.5
)


def test_version_1_is_read_whole_and_not_passed_on_to_children():
    environment = {VARIABLE: VERSION_1}
    assert (Inheritance.take_from(environment), environment) == (MEANING, {})
    assert Inheritance.take_from(environment) is None


def test_what_is_written_can_be_read():
    assert Inheritance.take_from(MEANING.environment()) == MEANING


@pytest.mark.parametrize(
    "text", [VERSION_1.replace('"version": 1', '"version": 2'), "", "[]", '{"version": 1}']
)
def test_what_cannot_be_read_is_refused_with_advice(text):
    with pytest.raises(InlineError, match="stop Inline, and start it"):
        Inheritance.take_from({VARIABLE: text})
