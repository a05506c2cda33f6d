import pytest

from inline.decisions.prefix import Prefix
from inline.web.denial_references import MEANINGS, Reference
from inline.web.gate.answers import GateReason

KNOWN = Reference(2_000_000_000, GateReason.RUNTIME_DENY, 7, Prefix.parse("192.0.2.1"))


@pytest.mark.parametrize("address", ["192.0.2.1", "2001:db8::1"])
@pytest.mark.parametrize("reason", MEANINGS)
def test_a_reference_is_read_however_it_was_copied(address, reason):
    made = KNOWN._replace(address=Prefix.parse(address), reason=reason)
    text = str(made)
    for copy in (
        text,
        f" {text.lower()}\n",
        text.replace("-", " "),
        text.replace("O", "0").replace("I", "1"),
    ):
        assert Reference.parse(copy) == made


def test_one_that_was_given_out_stays_readable():
    assert Reference.parse("O42ZI-AAEAA-D4AAA-CAHBQ") == KNOWN


@pytest.mark.parametrize(
    "junk", ["", "A", "example.test", "é" * 20, "A" * 20, "A" * 10_000, str(KNOWN)[:-6]], ids=len
)
def test_junk_is_no_reference(junk):
    with pytest.raises(ValueError):
        Reference.parse(junk)


def test_a_mistyped_letter_is_noticed():
    text = str(KNOWN).replace("-", "")
    for place in range(len(text) - 1):
        with pytest.raises(ValueError):
            Reference.parse(text[:place] + ("Z" if text[place] != "Z" else "Y") + text[place + 1 :])
