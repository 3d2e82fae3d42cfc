"""Writes a store with the ids that release 0.1.0 confused. Run it with that release on the path:

PYTHONPATH=RELEASE:. python tests/releases/0.1.0-ids/write.py
"""

from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from quantab_platform import Platform, __version__
from tests.releases import pinned

FOLDER = Path(__file__).parent

assert __version__ == "0.1.0"
with (
    TemporaryDirectory() as scratch,
    Platform(f"sqlite:///{scratch}/quantab.db", clock=lambda: datetime(2026, 3, 4, tzinfo=UTC)) as platform,
):
    for key, id_column in (("people", "user_id"), ("devices", "anonymous_id")):
        platform.experiments.create(key, ["control", "treatment"], [f"{key}:mean"], id=id_column)
    platform.ingest.events(FOLDER / "rows.csv")
    platform.users.erase("gone")
    platform.users.erase("77.0")
    pinned.dump(platform.store.engine, FOLDER / "store")
for path in (FOLDER / "store").iterdir():
    if len(pinned.read_lines(path)) == 1:
        path.unlink()
