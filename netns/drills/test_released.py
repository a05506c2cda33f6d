"""The part of the released interface that needs root; tests/interface has the rest."""

import pytest

from tests.interface import survey


@pytest.mark.parametrize("part", [survey.live, pytest.param(survey.lab_json, marks=pytest.mark.long)])
def test_nothing_that_was_released_has_gone(part):
    assert survey.missing(part, part()) == []
