import pytest

from tests.support.collector import open_site


@pytest.fixture
def site(sqlite_url):
    """For what does not depend on the database."""
    with open_site(sqlite_url) as opened:
        yield opened


@pytest.fixture
def each_site(database_url):
    with open_site(database_url) as opened:
        yield opened
