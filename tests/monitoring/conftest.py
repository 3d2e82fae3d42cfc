import pytest

from tests.support.receiver import Receiver


@pytest.fixture(autouse=True)
def _no_heartbeat_of_the_developer(monkeypatch):
    monkeypatch.delenv("QUANTAB_HEARTBEAT_URL", raising=False)


@pytest.fixture
def receiver():
    """Down until its `start` is called."""
    server = Receiver()
    yield server
    server.close()
