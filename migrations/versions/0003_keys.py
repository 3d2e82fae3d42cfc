"""Add the collector's keys, and the names that each has brought into the store."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "quantab_keys",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("prefix", sa.Text, nullable=False),
        sa.Column("scope", sa.Text, nullable=False),
        sa.Column("origins", sa.JSON, nullable=False),
        sa.Column("metrics", sa.JSON, nullable=False),
        sa.Column("rate", sa.Integer, nullable=False),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        sa.Column("revoked_us", sa.BigInteger),
        sa.UniqueConstraint("digest", name="uq_quantab_keys_digest"),
    )
    op.create_table(
        "quantab_key_names",
        sa.Column("key_id", sa.Integer, sa.ForeignKey("quantab_keys.id"), primary_key=True),
        sa.Column("field", sa.Text, primary_key=True),
        sa.Column("digest", sa.BigInteger, primary_key=True),
    )
