import pytest

from deadlockguard.demo.provider import Provider


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider
