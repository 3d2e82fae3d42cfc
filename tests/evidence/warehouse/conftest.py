"""These tests run on PostgreSQL, or on the Trino that `make trino` names in the environment."""

import os

import pytest

from tests.evidence.warehouse.lakes import TRINO_FOLDER, TRINO_URL, PostgresLake, TrinoLake
from tests.evidence.warehouse.twins import Twins


@pytest.fixture
def lake(request):
    if url := os.environ.get(TRINO_URL):
        return TrinoLake(url, os.environ[TRINO_FOLDER])
    return PostgresLake(request.getfixturevalue("postgres_url"))


@pytest.fixture
def twins(lake, tmp_path):
    pair = Twins(lake, tmp_path)
    yield pair
    pair.close()
