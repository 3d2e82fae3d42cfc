import pytest
import sqlalchemy as sa

from quantab_platform.errors import StoreError
from quantab_platform.store.tables import BODY_FORMAT
from tests.support.experiments import run_experiment


@pytest.mark.parametrize("table", ["quantab_definitions", "quantab_analyses"])
def test_a_stored_body_carries_its_format_and_a_later_one_is_refused(platform, table):
    run_experiment(platform, users=50)
    stored = platform.analyze("test")
    bodies = sa.table(table, sa.column("body", sa.JSON))
    with platform.store.write() as commit:
        body = commit.connection.scalar(sa.select(bodies.c.body))
        assert body["format"] == BODY_FORMAT
        commit.connection.execute(bodies.update().values(body=body | {"format": BODY_FORMAT + 1}))
    with pytest.raises(StoreError, match="Upgrade quantab"):
        platform.results.verify(stored.id)
