"""Everything that a monitor remembers, so that a restart or a second monitor is harmless."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, ForeignKey, Index, Integer, Table, Text

from quantab_platform.store.tables import BigKey, metadata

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
