"""Fixtures for every test: both databases, a store on each, a settable clock and the command line."""

from datetime import timedelta

import pytest
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

from quantab_platform import Platform
from tests.support import postgres as postgres_server
from tests.support.data import START, Clock
from tests.support.services import require

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_store_of_the_developer(monkeypatch):
    monkeypatch.delenv("QUANTAB_DATABASE_URL", raising=False)


@pytest.fixture(scope="session")
def postgres():
    require(postgres_server.binaries(), "PostgreSQL")
    with postgres_server.Postgres() as server:
        yield server


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/quantab.db"


@pytest.fixture
def postgres_url(postgres):
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    """An empty database of each kind."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def clock():
    """Starts an hour after tests.support.data.START."""
    return Clock(START + timedelta(hours=1))


@pytest.fixture
def platform(database_url, clock):
    with Platform(database_url, clock=clock) as opened:
        opened.store.require(create=True)
        yield opened


@pytest.fixture
def store(platform):
    return platform.store


@pytest.fixture
def cli(database_url):
    """Runs `quantab ...` on the store in this process, on the real clock. Its hints have no `--db`."""
    from quantab_platform.cli.main import app

    def run(*arguments, **options):
        runner = CliRunner(env={"QUANTAB_DATABASE_URL": database_url})
        return runner.invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)

    return run
