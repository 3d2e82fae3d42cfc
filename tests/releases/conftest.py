"""The store that release 0.1.0 wrote, upgraded on each database."""

import pytest

from tests.releases import pinned
from tests.releases.release_0_1_0 import FOLDER, NOW, REVISION


@pytest.fixture
def quantab(database_url):
    """Runs a command on the upgraded store, at the moment when it was dumped."""

    def run(command):
        return pinned.run(database_url, NOW, command)

    pinned.load(database_url, FOLDER / "store", REVISION)
    assert run("db upgrade")["output"]["previous"] == REVISION
    return run
