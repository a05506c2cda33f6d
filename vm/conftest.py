import pytest

from vm.machine import Gateway, run


@pytest.fixture(scope="module")
def gateway():
    with Gateway() as lab:
        yield lab


@pytest.fixture(autouse=True)
def journal():
    yield
    print(run("journalctl -b -u inline -n 40 --no-pager -o cat"))  # shown only for a check that failed
