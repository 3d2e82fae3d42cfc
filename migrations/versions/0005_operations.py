"""Add what a delivery's attempts have achieved, and the table that readiness probes write to."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("quantab_deliveries", sa.Column("progress", sa.JSON, nullable=False, server_default="{}"))
    op.create_table("quantab_probes", sa.Column("ballast", sa.LargeBinary, nullable=False))
