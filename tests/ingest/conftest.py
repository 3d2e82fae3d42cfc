import shutil
from itertools import count

import pytest

from quantab_platform import Platform
from tests.ingest.stored import NOW, Loaded, stored


@pytest.fixture
def load(_new_sqlite_store, tmp_path):
    """Loads text, bytes or a path into a new SQLite store, and gives back what the store then holds."""
    numbers = count()

    def run(content, name="data.csv", kind="events", **options):
        folder = tmp_path / f"load-{next(numbers)}"
        folder.mkdir()
        path = content
        if isinstance(content, str | bytes):
            path = folder / name
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        with Platform(f"sqlite:///{shutil.copy(_new_sqlite_store, folder)}", clock=lambda: NOW) as platform:
            report = getattr(platform.ingest, kind)(path, **options)
            rejects = platform.ingest.rejects(1).rejects
            return Loaded(report, stored(platform, "events"), stored(platform, "exposures"), rejects)

    return run
