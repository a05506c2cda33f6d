import pytest

from vm.machine import Gateway, log

pytest.register_assert_rewrite("vm.director")


@pytest.fixture(scope="module")
def gateway():
    with Gateway() as lab:
        yield lab


@pytest.fixture(autouse=True)
def journal():
    yield
    print(log()[-3000:])  # shown only for a check that failed
