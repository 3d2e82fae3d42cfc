import pytest


@pytest.fixture
def database_url(sqlite_url):
    """Rendering does not depend on the database. The served pages are tested on both."""
    return sqlite_url


@pytest.fixture
def platform(platform):
    platform.metrics.add("load", unit="ms")
    return platform
