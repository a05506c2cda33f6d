"""Whatever a program could use in a release is still there. The drills check what needs root."""

import pytest

from tests.interface import survey


@pytest.mark.parametrize("part", survey.OFFLINE)
def test_nothing_that_was_released_has_gone(part):
    assert survey.missing(part, part()) == []
