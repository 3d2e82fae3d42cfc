"""Every table, by subject. Times are microseconds since the epoch, in UTC."""

from typing import Any

import sqlalchemy as sa

from quantab_platform.errors import StoreError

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

BODY_FORMAT = 1
"""Raised when a body changes in a way that an earlier release would misread."""


class VersionedJSON(sa.TypeDecorator[dict[str, Any]]):
    """A definition or a result as JSON, stored with its format version. One without a version is of 1."""

    impl = sa.JSON
    cache_ok = True

    def process_bind_param(self, value: dict[str, Any] | None, dialect: sa.Dialect) -> dict[str, Any] | None:
        return value and {**value, "format": BODY_FORMAT}

    def process_result_value(self, value: Any | None, dialect: sa.Dialect) -> dict[str, Any] | None:
        if value and (found := value.pop("format", 1)) > BODY_FORMAT:
            raise StoreError(
                f"The store holds data of format {found}, and this release reads up to {BODY_FORMAT}. "
                "Upgrade quantab."
            )
        return value


def _table(name: str, *parts: sa.schema.SchemaItem, **options: Any) -> sa.Table:
    return sa.Table(f"quantab_{name}", metadata, *parts, **options)


def _numbered(name: str, *parts: sa.schema.SchemaItem, key: Any = BigKey) -> sa.Table:
    """A table whose rows get a rising `id` that is never used again, even after a delete."""
    return _table(name, sa.Column("id", key, primary_key=True), *parts, sqlite_autoincrement=True)


# Commits and definitions

counter = _table(
    "counter",
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("commit_number", sa.BigInteger, nullable=False),
    sa.Column("last_serial", sa.BigInteger, nullable=False),
    sa.Column("last_user_key", sa.BigInteger, nullable=False),
    sa.Column("salt", sa.Text, nullable=False),
    sa.Column("has_tombstones", sa.Boolean, nullable=False),
)

# Always empty: a readiness probe adds a row and deletes it, to learn whether there is room.
probes = _table("probes", sa.Column("ballast", sa.LargeBinary, nullable=False))

definitions = _table(
    "definitions",
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("name", Id, primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("commit_number", sa.BigInteger, nullable=False, index=True),
    sa.Column("changed_us", sa.BigInteger, nullable=False),
    sa.Column("body", VersionedJSON(none_as_null=True)),
    sa.Column("note", sa.Text),
    sa.Column("author", sa.Text),
)

# Users, and their events and exposures

users = _table(
    "users",
    sa.Column("user_key", BigKey, primary_key=True, autoincrement=False),
    sa.Column("external_id", Id, nullable=False),
    # 0 for a user id, and 1 for an anonymous id.
    sa.Column("kind", sa.SmallInteger, nullable=False),
    sa.UniqueConstraint("external_id", "kind"),
)

links = _table(
    "links",
    sa.Column("user_key", sa.BigInteger, primary_key=True),
    sa.Column("anonymous_key", sa.BigInteger, primary_key=True, index=True),
    sqlite_with_rowid=False,
)

tombstones = _table(
    "tombstones",
    sa.Column("digest", Id, primary_key=True),
    sa.Column("kind", sa.SmallInteger, primary_key=True),
    sa.Column("erased_us", sa.BigInteger, nullable=False),
)

streams = _table(
    "streams",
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
changes = _table(
    "changes",
    sa.Column("stream_id", sa.Integer, primary_key=True),
    sa.Column("hour", sa.Integer, primary_key=True),
    sa.Column("commit_number", sa.BigInteger, nullable=False),
    sqlite_with_rowid=False,
)


def _record_columns(*, keyed: bool) -> list[sa.Column[Any]]:
    """What events, exposures and their history share.

    The owner is the user id, else the anonymous id, with which an event was first reported.
    """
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


events = _table(
    "events",
    *_record_columns(keyed=True),
    sa.Column("value", sa.Double, nullable=False),
    sa.Column("dimensions", sa.Text, key="label"),
    sqlite_with_rowid=False,
)

exposures = _table(
    "exposures",
    *_record_columns(keyed=True),
    sa.Column("variant", sa.Text, key="label", nullable=False),
    sqlite_with_rowid=False,
)

RECORDS = {"events": events, "exposures": exposures}

# A row stood from its commit_number until just before its retired_commit; equal numbers mean never.
history = _table(
    "history",
    sa.Column("id", BigKey, primary_key=True),
    *_record_columns(keyed=False),
    sa.Column("value", sa.Double),
    sa.Column("label", sa.Text),
    sa.Column("retired_commit", sa.BigInteger, nullable=False),
    sa.Index("ix_quantab_history_identity", "stream_id", "owner_key", "identity"),
)

# SQLite walks a long row from its start, so the columns that every analysis reads come first.
blocks = _numbered(
    "blocks",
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
)

# Files that were loaded, and rows that were not

imports = _numbered(
    "imports",
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("fingerprint", sa.Text, nullable=False, index=True),
    sa.Column("state", sa.Text, nullable=False, index=True),
    sa.Column("started_us", sa.BigInteger, nullable=False),
    sa.Column("touched_us", sa.BigInteger, nullable=False),
    sa.Column("position", sa.BigInteger, nullable=False),
    sa.Column("counts", sa.JSON, nullable=False),
    sa.Column("first_us", sa.BigInteger),
    sa.Column("last_us", sa.BigInteger),
    key=sa.Integer,
)

import_streams = _table(
    "import_streams",
    sa.Column("import_id", sa.Integer, primary_key=True),
    sa.Column("stream_id", sa.Integer, primary_key=True),
)

# The serials of rows that a second import, or a request (no import_id), brought again.
claims = _numbered(
    "claims",
    sa.Column("holder_id", sa.Integer, nullable=False, index=True),
    sa.Column("import_id", sa.Integer),
    sa.Column("serials", sa.LargeBinary, nullable=False),
)

rejects = _numbered(
    "rejects",
    sa.Column("import_id", sa.Integer),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("line", sa.BigInteger, nullable=False),
    sa.Column("reason", sa.Text, nullable=False),
    sa.Column("content", sa.Text, nullable=False),
    sa.Column("user_id", sa.Text),
    sa.Column("anonymous_id", sa.Text),
    sa.Column("received_us", sa.BigInteger, nullable=False),
    sa.Index("ix_quantab_rejects_import_id", "import_id", "line"),
)

# Results

analyses = _numbered(
    "analyses",
    sa.Column("experiment", Id, nullable=False, index=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    sa.Column("body", VersionedJSON, nullable=False),
    # The monitor's own, of a running experiment. No other is ever deleted.
    sa.Column("routine", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Index("quantab_analyses_by_routine", "experiment", "routine", "created_us"),
    key=sa.Integer,
)

# Each threshold that an analysis has tried, since every one counts in later corrections.
tried_measures = _table(
    "tried_measures",
    sa.Column("experiment", Id, primary_key=True),
    sa.Column("measure", Id, primary_key=True),
    sa.Column("commit_number", sa.BigInteger, nullable=False),
)

aa_checks = _numbered(
    "aa_checks",
    sa.Column("experiment", Id, nullable=False, index=True),
    sa.Column("measure", Id, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("commit_number", sa.BigInteger, nullable=False),
    sa.Column("checked_us", sa.BigInteger, nullable=False),
    sa.Column("body", VersionedJSON, nullable=False),
    key=sa.Integer,
)

# Keys

keys = _table(
    "keys",
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("digest", sa.Text, nullable=False, unique=True),
    # The secret's first characters, by which an operator recognises it.
    sa.Column("prefix", sa.Text, nullable=False),
    sa.Column("scope", sa.Text, nullable=False),
    sa.Column("origins", sa.JSON, nullable=False),
    sa.Column("metrics", sa.JSON, nullable=False),
    sa.Column("rate", sa.Integer, nullable=False),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    sa.Column("revoked_us", sa.BigInteger),
)

# The distinct values that each key has sent in each field. Only digests are kept, since a page's path can
# name a person.
key_names = _table(
    "key_names",
    sa.Column("key_id", sa.Integer, sa.ForeignKey("quantab_keys.id"), primary_key=True),
    sa.Column("field", sa.Text, primary_key=True),
    sa.Column("digest", sa.BigInteger, primary_key=True),
)

# Monitoring

jobs = _table(
    "jobs",
    # Empty for a job that serves the whole store.
    sa.Column("experiment", sa.Text, primary_key=True),
    sa.Column("kind", sa.Text, primary_key=True),
    # Rises with every claim. Only the holder of the current number may write the job's results.
    sa.Column("fence", sa.BigInteger, nullable=False),
    sa.Column("holder", sa.Text),
    sa.Column("lease_us", sa.BigInteger),
    sa.Column("started_us", sa.BigInteger, nullable=False),
    # Digests of the definition at the last attempt, and of all that the last success read.
    sa.Column("plan", sa.Text, nullable=False),
    sa.Column("inputs", sa.Text),
    sa.Column("failures", sa.Integer, nullable=False),
    sa.Column("error", sa.Text),
)

# At most one row: up to this commit, late data has been dealt with in all but the unsettled experiments.
sweeps = _table(
    "sweeps",
    sa.Column("commit_number", sa.BigInteger, nullable=False),
    sa.Column("at_us", sa.BigInteger, nullable=False),
    sa.Column("unsettled", sa.JSON, nullable=False),
)

job_runs = _numbered(
    "job_runs",
    sa.Column("experiment", sa.Text, nullable=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("monitor", sa.Text, nullable=False),
    sa.Column("started_us", sa.BigInteger, nullable=False),
    sa.Column("finished_us", sa.BigInteger, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("detail", sa.Text, nullable=False),
    sa.Index("quantab_job_runs_by_job", "experiment", "kind", "status", "id"),
)

latest_looks = _table(
    "latest_looks",
    sa.Column("experiment", sa.Text, primary_key=True),
    sa.Column("commit_number", sa.BigInteger, nullable=False),
    sa.Column("at_us", sa.BigInteger, nullable=False),
    sa.Column("body", VersionedJSON, nullable=False),
)

looks = _numbered(
    "looks",
    sa.Column("experiment", sa.Text, nullable=False),
    sa.Column("at_us", sa.BigInteger, nullable=False),
    sa.Column("changed", sa.Boolean, nullable=False),
    sa.Column("results", sa.JSON, nullable=False),
    sa.Index("quantab_looks_by_experiment", "experiment", "id"),
)

# Only ever appended to. A guardrail's present state is its newest row.
guardrail_states = _numbered(
    "guardrail_states",
    sa.Column("experiment", sa.Text, nullable=False),
    sa.Column("measure", sa.Text, nullable=False),
    sa.Column("variant", sa.Text, nullable=False),
    sa.Column("phase", sa.Integer, nullable=False),
    sa.Column("tolerance", sa.Text, nullable=False),
    sa.Column("on_breach", sa.Text, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("at_us", sa.BigInteger, nullable=False),
    sa.Column("analysis_id", sa.BigInteger),
    sa.Index("quantab_guardrail_states_by_guardrail", "experiment", "measure", "variant", "id"),
)

alerts = _numbered(
    "alerts",
    sa.Column("experiment", sa.Text, nullable=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("subject", sa.Text, nullable=False),
    sa.Column("title", sa.Text, nullable=False),
    sa.Column("message", sa.Text, nullable=False),
    sa.Column("details", sa.JSON, nullable=False),
    sa.Column("opened_us", sa.BigInteger, nullable=False),
    sa.Column("acknowledged_us", sa.BigInteger),
    sa.Column("note", sa.Text),
    sa.Column("closed_us", sa.BigInteger),
    sa.Index("quantab_alerts_by_experiment", "experiment", "closed_us"),
)

deliveries = _numbered(
    "deliveries",
    sa.Column("alert_id", BigKey, sa.ForeignKey("quantab_alerts.id"), nullable=False),
    sa.Column("destination", sa.Text, nullable=False),
    sa.Column("message_id", sa.Text, nullable=False),
    sa.Column("payload", sa.JSON, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    # Null once there is nothing more to try.
    sa.Column("due_us", sa.BigInteger),
    sa.Column("delivered_us", sa.BigInteger),
    sa.Column("error", sa.Text),
    sa.Column("progress", sa.JSON, nullable=False, server_default="{}"),
    sa.Index("quantab_deliveries_by_alert", "alert_id"),
    sa.Index("quantab_deliveries_by_due", "due_us"),
)
