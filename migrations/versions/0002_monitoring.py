"""Add jobs, looks, guardrail states, alerts and their deliveries."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _create_jobs()
    _create_looks()
    _create_alerts()


def _create_jobs() -> None:
    op.create_table(
        "quantab_jobs",
        sa.Column("experiment", sa.Text, primary_key=True),
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("fence", sa.BigInteger, nullable=False),
        sa.Column("holder", sa.Text),
        sa.Column("lease_us", sa.BigInteger),
        sa.Column("started_us", sa.BigInteger, nullable=False),
        sa.Column("plan", sa.Text, nullable=False),
        sa.Column("inputs", sa.Text),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("error", sa.Text),
    )
    op.create_table(
        "quantab_job_runs",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("experiment", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("monitor", sa.Text, nullable=False),
        sa.Column("started_us", sa.BigInteger, nullable=False),
        sa.Column("finished_us", sa.BigInteger, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("detail", sa.Text, nullable=False),
        sa.Index("quantab_job_runs_by_job", "experiment", "kind", "status", "id"),
        sqlite_autoincrement=True,
    )


def _create_looks() -> None:
    op.create_table(
        "quantab_latest_looks",
        sa.Column("experiment", sa.Text, primary_key=True),
        sa.Column("commit_number", sa.BigInteger, nullable=False),
        sa.Column("at_us", sa.BigInteger, nullable=False),
        sa.Column("body", sa.JSON, nullable=False),
    )
    op.create_table(
        "quantab_looks",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("experiment", sa.Text, nullable=False),
        sa.Column("at_us", sa.BigInteger, nullable=False),
        sa.Column("changed", sa.Boolean, nullable=False),
        sa.Column("results", sa.JSON, nullable=False),
        sa.Index("quantab_looks_by_experiment", "experiment", "id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "quantab_guardrail_states",
        sa.Column("id", _ID, primary_key=True),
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
        sqlite_autoincrement=True,
    )


def _create_alerts() -> None:
    op.create_table(
        "quantab_alerts",
        sa.Column("id", _ID, primary_key=True),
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
        sqlite_autoincrement=True,
    )
    op.create_table(
        "quantab_deliveries",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("alert_id", _ID, sa.ForeignKey("quantab_alerts.id"), nullable=False),
        sa.Column("destination", sa.Text, nullable=False),
        sa.Column("message_id", sa.Text, nullable=False),
        sa.Column("payload", sa.JSON, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("due_us", sa.BigInteger),
        sa.Column("delivered_us", sa.BigInteger),
        sa.Column("error", sa.Text),
        sa.Index("quantab_deliveries_by_alert", "alert_id"),
        sa.Index("quantab_deliveries_by_due", "due_us"),
        sqlite_autoincrement=True,
    )
