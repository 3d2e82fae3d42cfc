"""Add to each import the span of time that its file's rows cover."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("quantab_imports", sa.Column("first_us", sa.BigInteger))
    op.add_column("quantab_imports", sa.Column("last_us", sa.BigInteger))
