import pytest

from inline.lab.gateway import Inline
from inline.lab.network import Lab
from netns.harm.scenario import logs_of


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab
        # Pytest shows these only for a drill that failed.
        print(logs_of(lab))


@pytest.fixture
def run_inline(lab):
    """Start `inline run` in the gateway, given its rules and any options."""
    return lambda rules, *options: Inline(lab.gateway, rules).start(*options)


@pytest.fixture(params=[4, 6], ids=["ipv4", "ipv6"])
def version(request):
    return request.param
