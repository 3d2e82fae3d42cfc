"""Tell the monitor's routine analyses from the rest, and remember how far late data has been looked for."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    # Nothing says who asked for an earlier analysis, so none of them counts as routine.
    op.add_column(
        "quantab_analyses", sa.Column("routine", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.create_index(
        "quantab_analyses_by_routine", "quantab_analyses", ["experiment", "routine", "created_us"]
    )
    op.create_index("ix_quantab_definitions_commit_number", "quantab_definitions", ["commit_number"])
    op.create_table(
        "quantab_sweeps",
        sa.Column("commit_number", sa.BigInteger, nullable=False),
        sa.Column("at_us", sa.BigInteger, nullable=False),
        sa.Column("unsettled", sa.JSON, nullable=False),
    )
