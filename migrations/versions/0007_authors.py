"""Record who made each change to a definition."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("quantab_definitions", sa.Column("author", sa.Text))
