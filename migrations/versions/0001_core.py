"""Events, exposures and their history, column blocks, definitions, imports and analyses."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

BigKey = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "quantab_aa_checks",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("experiment", Id, nullable=False),
        sa.Column("measure", Id, nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("commit_number", sa.BigInteger(), nullable=False),
        sa.Column("checked_us", sa.BigInteger(), nullable=False),
        sa.Column("body", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_quantab_aa_checks"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_quantab_aa_checks_experiment", "quantab_aa_checks", ["experiment"])
    op.create_table(
        "quantab_analyses",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("experiment", Id, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("created_us", sa.BigInteger(), nullable=False),
        sa.Column("body", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_quantab_analyses"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_quantab_analyses_experiment", "quantab_analyses", ["experiment"])
    op.create_table(
        "quantab_blocks",
        sa.Column("id", BigKey, nullable=False),
        sa.Column("stream_id", sa.Integer(), nullable=False),
        sa.Column("day", sa.Integer(), nullable=False),
        sa.Column("retraction", sa.Boolean(), nullable=False),
        sa.Column("rows", sa.Integer(), nullable=False),
        sa.Column("first_us", sa.BigInteger(), nullable=False),
        sa.Column("last_us", sa.BigInteger(), nullable=False),
        sa.Column("users", sa.LargeBinary(), nullable=False),
        sa.Column("times", sa.LargeBinary(), nullable=False),
        sa.Column("amounts", sa.LargeBinary(), nullable=False),
        sa.Column("anonymous", sa.LargeBinary(), nullable=False),
        sa.Column("serials", sa.LargeBinary(), nullable=False),
        sa.Column("labels", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_quantab_blocks"),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "ix_quantab_blocks_day",
        "quantab_blocks",
        ["stream_id", "day", "retraction", "rows", "first_us", "last_us"],
    )
    op.create_table(
        "quantab_claims",
        sa.Column("id", BigKey, nullable=False),
        sa.Column("holder_id", sa.Integer(), nullable=False),
        sa.Column("import_id", sa.Integer(), nullable=True),
        sa.Column("serials", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_quantab_claims"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_quantab_claims_holder_id", "quantab_claims", ["holder_id"])
    op.create_table(
        "quantab_counter",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("commit_number", sa.BigInteger(), nullable=False),
        sa.Column("last_serial", sa.BigInteger(), nullable=False),
        sa.Column("last_user_key", sa.BigInteger(), nullable=False),
        sa.Column("salt", sa.Text(), nullable=False),
        sa.Column("has_tombstones", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_quantab_counter"),
    )
    op.create_table(
        "quantab_definitions",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("name", Id, nullable=False),
        sa.Column("version", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("commit_number", sa.BigInteger(), nullable=False),
        sa.Column("changed_us", sa.BigInteger(), nullable=False),
        sa.Column("body", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("note", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("kind", "name", "version", name="pk_quantab_definitions"),
    )
    op.create_table(
        "quantab_events",
        sa.Column("stream_id", sa.Integer(), nullable=False),
        sa.Column("owner_key", sa.BigInteger(), nullable=False),
        sa.Column("identity", Id, nullable=False),
        sa.Column("user_key", sa.BigInteger(), nullable=True),
        sa.Column("anonymous_key", sa.BigInteger(), nullable=True),
        sa.Column("time_us", sa.BigInteger(), nullable=False),
        sa.Column("skew_us", sa.BigInteger(), nullable=False),
        sa.Column("received_us", sa.BigInteger(), nullable=False),
        sa.Column("serial", sa.BigInteger(), nullable=False),
        sa.Column("commit_number", sa.BigInteger(), nullable=False),
        sa.Column("import_id", sa.Integer(), nullable=True),
        sa.Column("value", sa.Double(), nullable=False),
        sa.Column("dimensions", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("stream_id", "owner_key", "identity", name="pk_quantab_events"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "quantab_exposures",
        sa.Column("stream_id", sa.Integer(), nullable=False),
        sa.Column("owner_key", sa.BigInteger(), nullable=False),
        sa.Column("identity", Id, nullable=False),
        sa.Column("user_key", sa.BigInteger(), nullable=True),
        sa.Column("anonymous_key", sa.BigInteger(), nullable=True),
        sa.Column("time_us", sa.BigInteger(), nullable=False),
        sa.Column("skew_us", sa.BigInteger(), nullable=False),
        sa.Column("received_us", sa.BigInteger(), nullable=False),
        sa.Column("serial", sa.BigInteger(), nullable=False),
        sa.Column("commit_number", sa.BigInteger(), nullable=False),
        sa.Column("import_id", sa.Integer(), nullable=True),
        sa.Column("variant", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("stream_id", "owner_key", "identity", name="pk_quantab_exposures"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "quantab_history",
        sa.Column("id", BigKey, nullable=False),
        sa.Column("stream_id", sa.Integer(), nullable=False),
        sa.Column("owner_key", sa.BigInteger(), nullable=False),
        sa.Column("identity", Id, nullable=False),
        sa.Column("user_key", sa.BigInteger(), nullable=True),
        sa.Column("anonymous_key", sa.BigInteger(), nullable=True),
        sa.Column("time_us", sa.BigInteger(), nullable=False),
        sa.Column("skew_us", sa.BigInteger(), nullable=False),
        sa.Column("received_us", sa.BigInteger(), nullable=False),
        sa.Column("serial", sa.BigInteger(), nullable=False),
        sa.Column("commit_number", sa.BigInteger(), nullable=False),
        sa.Column("import_id", sa.Integer(), nullable=True),
        sa.Column("value", sa.Double(), nullable=True),
        sa.Column("label", sa.Text(), nullable=True),
        sa.Column("retired_commit", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_quantab_history"),
    )
    op.create_index("ix_quantab_history_identity", "quantab_history", ["stream_id", "owner_key", "identity"])
    op.create_table(
        "quantab_imports",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("started_us", sa.BigInteger(), nullable=False),
        sa.Column("touched_us", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("counts", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_quantab_imports"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_quantab_imports_fingerprint", "quantab_imports", ["fingerprint"])
    op.create_index("ix_quantab_imports_state", "quantab_imports", ["state"])
    op.create_table(
        "quantab_links",
        sa.Column("user_key", sa.BigInteger(), nullable=False),
        sa.Column("anonymous_key", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("user_key", "anonymous_key", name="pk_quantab_links"),
        sqlite_with_rowid=False,
    )
    op.create_index("ix_quantab_links_anonymous_key", "quantab_links", ["anonymous_key"])
    op.create_table(
        "quantab_rejects",
        sa.Column("id", BigKey, nullable=False),
        sa.Column("import_id", sa.Integer(), nullable=True),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("line", sa.BigInteger(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("content", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=True),
        sa.Column("anonymous_id", sa.Text(), nullable=True),
        sa.Column("received_us", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_quantab_rejects"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_quantab_rejects_import_id", "quantab_rejects", ["import_id", "line"])
    op.create_table(
        "quantab_streams",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("name", Id, nullable=False),
        sa.Column("rows", sa.BigInteger(), nullable=False),
        sa.Column("first_commit", sa.BigInteger(), nullable=False),
        sa.Column("last_commit", sa.BigInteger(), nullable=False),
        sa.Column("newest_us", sa.BigInteger(), nullable=True),
        sa.Column("received_us", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_quantab_streams"),
        sa.UniqueConstraint("kind", "name", name="uq_quantab_streams_kind"),
    )
    op.create_table(
        "quantab_tombstones",
        sa.Column("digest", Id, nullable=False),
        sa.Column("erased_us", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name="pk_quantab_tombstones"),
    )
    op.create_table(
        "quantab_tried_measures",
        sa.Column("experiment", Id, nullable=False),
        sa.Column("measure", Id, nullable=False),
        sa.Column("commit_number", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("experiment", "measure", name="pk_quantab_tried_measures"),
    )
    op.create_table(
        "quantab_users",
        sa.Column("user_key", BigKey, autoincrement=False, nullable=False),
        sa.Column("external_id", Id, nullable=False),
        sa.PrimaryKeyConstraint("user_key", name="pk_quantab_users"),
        sa.UniqueConstraint("external_id", name="uq_quantab_users_external_id"),
    )
    op.create_table(
        "quantab_changes",
        sa.Column("stream_id", sa.Integer(), nullable=False),
        sa.Column("hour", sa.Integer(), nullable=False),
        sa.Column("commit_number", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("stream_id", "hour", name="pk_quantab_changes"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "quantab_import_streams",
        sa.Column("import_id", sa.Integer(), nullable=False),
        sa.Column("stream_id", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("import_id", "stream_id", name="pk_quantab_import_streams"),
    )
    first_row = sa.text("INSERT INTO quantab_counter VALUES (1, 0, 0, 0, :salt, false)")
    op.execute(first_row.bindparams(salt=secrets.token_hex(16)))
    if op.get_bind().dialect.name == "postgresql":
        # Blocks are packed already; compressing them again would only slow every read and write.
        for column in ("users", "times", "amounts", "anonymous", "serials", "labels"):
            op.execute(f"ALTER TABLE quantab_blocks ALTER COLUMN {column} SET STORAGE EXTERNAL")
