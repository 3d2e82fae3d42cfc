"""Every table. Times are microseconds since the epoch, in UTC."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import JSON, BigInteger, Boolean, Column, ForeignKey, Index, Integer, Table, Text

metadata = sa.MetaData(
    naming_convention={
        "ix": "ix_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "pk": "pk_%(table_name)s",
    }
)

# SQLite numbers only INTEGER keys by itself.
BigKey = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
# Ids compare byte by byte on both databases, which is also PostgreSQL's fastest order.
Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

counter = sa.Table(
    "quantab_counter",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("commit_number", sa.BigInteger, nullable=False),
    sa.Column("last_serial", sa.BigInteger, nullable=False),
    sa.Column("last_user_key", sa.BigInteger, nullable=False),
    sa.Column("salt", sa.Text, nullable=False),
    sa.Column("has_tombstones", sa.Boolean, nullable=False),
)

definitions = sa.Table(
    "quantab_definitions",
    metadata,
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("name", Id, primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("commit_number", sa.BigInteger, nullable=False),
    sa.Column("changed_us", sa.BigInteger, nullable=False),
    sa.Column("body", sa.JSON(none_as_null=True)),
    sa.Column("note", sa.Text),
)

users = sa.Table(
    "quantab_users",
    metadata,
    sa.Column("user_key", BigKey, primary_key=True, autoincrement=False),
    sa.Column("external_id", Id, nullable=False, unique=True),
)

links = sa.Table(
    "quantab_links",
    metadata,
    sa.Column("user_key", sa.BigInteger, primary_key=True),
    sa.Column("anonymous_key", sa.BigInteger, primary_key=True, index=True),
    sqlite_with_rowid=False,
)

tombstones = sa.Table(
    "quantab_tombstones",
    metadata,
    sa.Column("digest", Id, primary_key=True),
    sa.Column("erased_us", sa.BigInteger, nullable=False),
)

streams = sa.Table(
    "quantab_streams",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("name", Id, nullable=False),
    sa.Column("rows", sa.BigInteger, nullable=False),
    sa.Column("first_commit", sa.BigInteger, nullable=False),
    sa.Column("last_commit", sa.BigInteger, nullable=False),
    sa.Column("newest_us", sa.BigInteger),
    sa.Column("received_us", sa.BigInteger, nullable=False),
    sa.UniqueConstraint("kind", "name"),
)

# For each hour, the last commit whose earliest row lay in it: how late data is noticed without a scan.
changes = sa.Table(
    "quantab_changes",
    metadata,
    sa.Column("stream_id", sa.Integer, primary_key=True),
    sa.Column("hour", sa.Integer, primary_key=True),
    sa.Column("commit_number", sa.BigInteger, nullable=False),
    sqlite_with_rowid=False,
)


def _record_columns(*, keyed: bool) -> list[sa.Column[Any]]:
    """What events, exposures and their history share. The owner is the user id, else the anonymous id."""
    return [
        sa.Column("stream_id", sa.Integer, primary_key=keyed, nullable=False),
        sa.Column("owner_key", sa.BigInteger, primary_key=keyed, nullable=False),
        sa.Column("identity", Id, primary_key=keyed, nullable=False),
        sa.Column("user_key", sa.BigInteger),
        sa.Column("anonymous_key", sa.BigInteger),
        sa.Column("time_us", sa.BigInteger, nullable=False),
        sa.Column("skew_us", sa.BigInteger, nullable=False),
        sa.Column("received_us", sa.BigInteger, nullable=False),
        sa.Column("serial", sa.BigInteger, nullable=False),
        sa.Column("commit_number", sa.BigInteger, nullable=False),
        sa.Column("import_id", sa.Integer),
    ]


events = sa.Table(
    "quantab_events",
    metadata,
    *_record_columns(keyed=True),
    sa.Column("value", sa.Double, nullable=False),
    sa.Column("dimensions", sa.Text, key="label"),
    sqlite_with_rowid=False,
)

exposures = sa.Table(
    "quantab_exposures",
    metadata,
    *_record_columns(keyed=True),
    sa.Column("variant", sa.Text, key="label", nullable=False),
    sqlite_with_rowid=False,
)

# A row stood from its commit_number until just before its retired_commit; equal numbers mean never.
history = sa.Table(
    "quantab_history",
    metadata,
    sa.Column("id", BigKey, primary_key=True),
    *_record_columns(keyed=False),
    sa.Column("value", sa.Double),
    sa.Column("label", sa.Text),
    sa.Column("retired_commit", sa.BigInteger, nullable=False),
    sa.Index("ix_quantab_history_identity", "stream_id", "owner_key", "identity"),
)

# SQLite walks a long row from its start, so the columns that every analysis reads come first.
blocks = sa.Table(
    "quantab_blocks",
    metadata,
    sa.Column("id", BigKey, primary_key=True),
    sa.Column("stream_id", sa.Integer, nullable=False),
    sa.Column("day", sa.Integer, nullable=False),
    sa.Column("retraction", sa.Boolean, nullable=False),
    sa.Column("rows", sa.Integer, nullable=False),
    sa.Column("first_us", sa.BigInteger, nullable=False),
    sa.Column("last_us", sa.BigInteger, nullable=False),
    sa.Column("users", sa.LargeBinary, nullable=False),
    sa.Column("times", sa.LargeBinary, nullable=False),
    sa.Column("amounts", sa.LargeBinary, nullable=False),
    sa.Column("anonymous", sa.LargeBinary, nullable=False),
    sa.Column("serials", sa.LargeBinary, nullable=False),
    sa.Column("labels", sa.LargeBinary, nullable=False),
    sa.Index("ix_quantab_blocks_day", "stream_id", "day", "retraction", "rows", "first_us", "last_us"),
    sqlite_autoincrement=True,
)

imports = sa.Table(
    "quantab_imports",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("fingerprint", sa.Text, nullable=False, index=True),
    sa.Column("state", sa.Text, nullable=False, index=True),
    sa.Column("started_us", sa.BigInteger, nullable=False),
    sa.Column("touched_us", sa.BigInteger, nullable=False),
    sa.Column("position", sa.BigInteger, nullable=False),
    sa.Column("counts", sa.JSON, nullable=False),
    sqlite_autoincrement=True,
)

import_streams = sa.Table(
    "quantab_import_streams",
    metadata,
    sa.Column("import_id", sa.Integer, primary_key=True),
    sa.Column("stream_id", sa.Integer, primary_key=True),
)

# The serials of rows that a second import, or a request (no import_id), brought again.
claims = sa.Table(
    "quantab_claims",
    metadata,
    sa.Column("id", BigKey, primary_key=True),
    sa.Column("holder_id", sa.Integer, nullable=False, index=True),
    sa.Column("import_id", sa.Integer),
    sa.Column("serials", sa.LargeBinary, nullable=False),
    sqlite_autoincrement=True,
)

rejects = sa.Table(
    "quantab_rejects",
    metadata,
    sa.Column("id", BigKey, primary_key=True),
    sa.Column("import_id", sa.Integer),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("line", sa.BigInteger, nullable=False),
    sa.Column("reason", sa.Text, nullable=False),
    sa.Column("content", sa.Text, nullable=False),
    sa.Column("user_id", sa.Text),
    sa.Column("anonymous_id", sa.Text),
    sa.Column("received_us", sa.BigInteger, nullable=False),
    sa.Index("ix_quantab_rejects_import_id", "import_id", "line"),
    sqlite_autoincrement=True,
)

analyses = sa.Table(
    "quantab_analyses",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("experiment", Id, nullable=False, index=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    sa.Column("body", sa.JSON, nullable=False),
    sqlite_autoincrement=True,
)

# Each threshold that an analysis has tried, since every one counts in later corrections.
tried_measures = sa.Table(
    "quantab_tried_measures",
    metadata,
    sa.Column("experiment", Id, primary_key=True),
    sa.Column("measure", Id, primary_key=True),
    sa.Column("commit_number", sa.BigInteger, nullable=False),
)

aa_checks = sa.Table(
    "quantab_aa_checks",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("experiment", Id, nullable=False, index=True),
    sa.Column("measure", Id, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("commit_number", sa.BigInteger, nullable=False),
    sa.Column("checked_us", sa.BigInteger, nullable=False),
    sa.Column("body", sa.JSON, nullable=False),
    sqlite_autoincrement=True,
)

RECORDS = {"events": events, "exposures": exposures}


keys = Table(
    "quantab_keys",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("digest", Text, nullable=False, unique=True),
    # The secret's first characters, by which an operator recognises it.
    Column("prefix", Text, nullable=False),
    Column("scope", Text, nullable=False),
    Column("origins", JSON, nullable=False),
    Column("metrics", JSON, nullable=False),
    Column("rate", Integer, nullable=False),
    Column("created_us", BigInteger, nullable=False),
    Column("revoked_us", BigInteger),
)

# The distinct values that each key has sent in each field. Only digests are kept, since a page's path can
# name a person.
key_names = Table(
    "quantab_key_names",
    metadata,
    Column("key_id", Integer, ForeignKey("quantab_keys.id"), primary_key=True),
    Column("field", Text, primary_key=True),
    Column("digest", BigInteger, primary_key=True),
)


jobs = Table(
    "quantab_jobs",
    metadata,
    # Empty for a job that serves the whole store.
    Column("experiment", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    # Rises with every claim. Only the holder of the current number may write the job's results.
    Column("fence", BigInteger, nullable=False),
    Column("holder", Text),
    Column("lease_us", BigInteger),
    Column("started_us", BigInteger, nullable=False),
    # Digests of the definition at the last attempt, and of all that the last success read.
    Column("plan", Text, nullable=False),
    Column("inputs", Text),
    Column("failures", Integer, nullable=False),
    Column("error", Text),
)

job_runs = Table(
    "quantab_job_runs",
    metadata,
    Column("id", BigKey, primary_key=True),
    Column("experiment", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("monitor", Text, nullable=False),
    Column("started_us", BigInteger, nullable=False),
    Column("finished_us", BigInteger, nullable=False),
    Column("status", Text, nullable=False),
    Column("detail", Text, nullable=False),
    Index("quantab_job_runs_by_job", "experiment", "kind", "status", "id"),
    sqlite_autoincrement=True,
)

latest_looks = Table(
    "quantab_latest_looks",
    metadata,
    Column("experiment", Text, primary_key=True),
    Column("commit_number", BigInteger, nullable=False),
    Column("at_us", BigInteger, nullable=False),
    Column("body", JSON, nullable=False),
)

looks = Table(
    "quantab_looks",
    metadata,
    Column("id", BigKey, primary_key=True),
    Column("experiment", Text, nullable=False),
    Column("at_us", BigInteger, nullable=False),
    Column("changed", Boolean, nullable=False),
    Column("results", JSON, nullable=False),
    Index("quantab_looks_by_experiment", "experiment", "id"),
    sqlite_autoincrement=True,
)

# Only ever appended to. A guardrail's present state is its newest row.
guardrail_states = Table(
    "quantab_guardrail_states",
    metadata,
    Column("id", BigKey, primary_key=True),
    Column("experiment", Text, nullable=False),
    Column("measure", Text, nullable=False),
    Column("variant", Text, nullable=False),
    Column("phase", Integer, nullable=False),
    Column("tolerance", Text, nullable=False),
    Column("on_breach", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("at_us", BigInteger, nullable=False),
    Column("analysis_id", BigInteger),
    Index("quantab_guardrail_states_by_guardrail", "experiment", "measure", "variant", "id"),
    sqlite_autoincrement=True,
)

alerts = Table(
    "quantab_alerts",
    metadata,
    Column("id", BigKey, primary_key=True),
    Column("experiment", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("title", Text, nullable=False),
    Column("message", Text, nullable=False),
    Column("details", JSON, nullable=False),
    Column("opened_us", BigInteger, nullable=False),
    Column("acknowledged_us", BigInteger),
    Column("note", Text),
    Column("closed_us", BigInteger),
    Index("quantab_alerts_by_experiment", "experiment", "closed_us"),
    sqlite_autoincrement=True,
)

deliveries = Table(
    "quantab_deliveries",
    metadata,
    Column("id", BigKey, primary_key=True),
    Column("alert_id", BigKey, ForeignKey("quantab_alerts.id"), nullable=False),
    Column("destination", Text, nullable=False),
    Column("message_id", Text, nullable=False),
    Column("payload", JSON, nullable=False),
    Column("attempts", Integer, nullable=False),
    # Null once there is nothing more to try.
    Column("due_us", BigInteger),
    Column("delivered_us", BigInteger),
    Column("error", Text),
    Index("quantab_deliveries_by_alert", "alert_id"),
    Index("quantab_deliveries_by_due", "due_us"),
    sqlite_autoincrement=True,
)
