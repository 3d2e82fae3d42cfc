"""What PostgreSQL needs of a client that must not hang: the store's connections, and a warehouse's."""

import logging
import re
from typing import Any
from urllib.parse import urlencode

import sqlalchemy as sa

from quantab_platform.store.tables import counter

log = logging.getLogger(__name__)

_DEFAULTS = {
    "connect_timeout": 10,
    # A SQL_ASCII database would hand back bytes. It stores what it is given, so UTF-8 survives.
    "client_encoding": "utf8",
    # A server that vanished without a word is noticed in a minute, where the system would take hours.
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
    "tcp_user_timeout": 60_000,
}
_HOST = r"(?:\[[^]/?@]+\]|[^]/?@:,[]+)(?::\d+)?"
_HOST_LIST = re.compile(
    rf"(?P<start>postgres[\w+]*://(?:[^/?@:]*(?::[^@]*)?@)?)(?P<hosts>{_HOST}(?:,{_HOST})+)"
    r"(?P<path>/[^?@]*)?(?:\?(?P<query>.*))?"
)
# A client that is frozen in the middle of a COPY or of a result is not idle, so no timeout of the server's
# ends it. Those who merely queue for the row wait for a lock, and not for their client.
_END_FROZEN = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user
      AND wait_event_type = 'Client' AND state_change < now() - make_interval(secs => %s)
      AND pid IN (
        SELECT pid FROM pg_locks WHERE relation = '{counter.name}'::regclass AND mode = 'RowExclusiveLock'
      )
"""


def with_hosts_in_query(text: str) -> str:
    """libpq's `postgresql://A:5432,B:5432/db` in the form that SQLAlchemy reads. Other text is unchanged."""
    if not (parts := _HOST_LIST.fullmatch(text)):
        return text
    servers = [sa.make_url(f"postgresql://{server}") for server in parts["hosts"].split(",")]
    names = ",".join(str(server.host) for server in servers)
    ports = ",".join(str(server.port or 5432) for server in servers)
    query = "&".join(filter(None, (urlencode({"host": names, "port": ports}), parts["query"])))
    return f"{parts['start']}{parts['path'] or '/'}?{query}"


def hosts(url: sa.URL) -> list[str]:
    """The servers that a URL names in its query."""
    return [host for listed in url.normalized_query.get("host", ()) for host in listed.split(",")]


def connect_arguments(url: sa.URL, **more: Any) -> dict[str, Any]:
    """Our settings for the driver, less those that the URL gives."""
    return {name: value for name, value in (_DEFAULTS | more).items() if name not in url.query}


def adapt_to_pooler(connection: Any, _record: object) -> None:
    """Prepare no statements behind a pooler, where the next transaction may meet another server process.

    Elsewhere they save a third of a small commit. A pooler gives itself away by making up a process id.
    """
    if connection.execute("SELECT pg_backend_pid()").fetchone()[0] != connection.info.backend_pid:
        connection.prepare_threshold = None
    connection.rollback()


def limit_waits(connection: Any, lock_seconds: float, *, writing: bool) -> None:
    """Limit this transaction alone, as the connection may be a host's or a pooler's."""
    limits = f"SET LOCAL lock_timeout = {round(lock_seconds * 1000)}"
    # For a frozen writer that `end_frozen_writer` has no right to end, because it is another user's.
    idle = "; SET LOCAL idle_in_transaction_session_timeout = '2min'" if writing else ""
    connection.execute(limits + idle, prepare=False)


def is_lock_timeout(error: object) -> bool:
    return getattr(error, "sqlstate", None) == "55P03"


def end_frozen_writer(connection: Any, silent_seconds: float) -> None:
    """End the session that holds the store's turn, if its client has been silent. Its commit rolls back."""
    if connection.execute(_END_FROZEN, [silent_seconds]).fetchall():
        log.warning("Ended a writer that held the store and had been silent for %g seconds.", silent_seconds)
