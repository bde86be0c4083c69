import pytest
from ranks import close_launches


@pytest.fixture(scope="session", autouse=True)
def launches():
    yield
    close_launches()
