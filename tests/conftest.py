"""Fixtures for every test: both databases, a store on each, a settable clock and the command line."""

import gc
import logging
import random
import shutil
from datetime import timedelta
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from typer.testing import CliRunner

from quantab_platform import Platform
from quantab_platform.stats.methods import resampling
from tests.support import postgres as postgres_server
from tests.support.data import START, Clock
from tests.support.services import require

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis would also draw on the constants of our modules, and which are loaded depends on earlier tests.
providers.is_local_module_file = lambda _: False


def pytest_collection_finish():
    """What the imports made lives to the end, so the garbage collector need not walk it again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup():
    """A/A checks and resamples that are given no seed get the same ones in every run, in fixtures too."""
    resampling.secrets = SimpleNamespace(randbits=random.Random(1).getrandbits)


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    """A command that runs in this process sets our logger's level and handler for good."""
    yield
    logger = logging.getLogger("quantab_platform")
    logger.handlers.clear()
    logger.setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def _no_store_of_the_developer(monkeypatch):
    monkeypatch.delenv("QUANTAB_DATABASE_URL", raising=False)


@pytest.fixture(scope="session")
def postgres():
    require(postgres_server.binaries(), "PostgreSQL")
    with postgres_server.Postgres() as server:
        yield server


def _migrated(url):
    with Platform(url) as opened:
        opened.store.require(create=True)
    return url


@pytest.fixture(scope="session")
def _new_sqlite_store(tmp_path_factory):
    return _migrated(f"sqlite:///{tmp_path_factory.mktemp('store')}/quantab.db").removeprefix("sqlite:///")


@pytest.fixture(scope="session")
def _new_postgres_store(postgres):
    return _migrated(postgres.create_database()).rpartition("/")[2]


def _needs_store(request):
    """These fixtures would migrate the database at once, and copying a new store is quicker."""
    return not {"platform", "site", "each_site"}.isdisjoint(request.fixturenames)


@pytest.fixture
def sqlite_url(request, tmp_path):
    if _needs_store(request):
        shutil.copy(request.getfixturevalue("_new_sqlite_store"), tmp_path / "quantab.db")
    return f"sqlite:///{tmp_path}/quantab.db"


@pytest.fixture
def postgres_url(request, postgres):
    template = request.getfixturevalue("_new_postgres_store") if _needs_store(request) else "template0"
    url = postgres.create_database(template=template)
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
def site(sqlite_url):
    """A running collector, for what does not depend on the database."""
    from tests.support.collector import open_site

    with open_site(sqlite_url) as opened:
        yield opened


@pytest.fixture
def cli(database_url):
    """Runs `quantab ...` on the store in this process, on the real clock. Its hints have no `--db`."""
    from quantab_platform.cli.main import app

    def run(*arguments, **options):
        runner = CliRunner(env={"QUANTAB_DATABASE_URL": database_url})
        return runner.invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)

    return run
