"""Keep user ids and anonymous ids apart, and mend the ids that stood for nobody or came through a float.

A text that was both kinds keeps its key as a user id, and gets a new one as an anonymous id. An erased text
stays erased as both, since its hash does not say which it was.
"""

import hashlib
import re
import struct
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

BigKey = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

USER, ANONYMOUS = 0, 1
FORTNIGHT_US = 14 * 86_400_000_000
# fmt: off
NOBODY = (
    "#N/A", "(none)", "(not set)", "(null)", "-", "00000000-0000-0000-0000-000000000000", "<NA>", "<nil>",
    "<null>", "Anonymous", "AnonymousUser", "False", "Guest", "N/A", "NAN", "NONE", "NULL", "NaN", "None",
    "Null", "Unknown", "[object Object]", "\\N", "anonymous", "anonymousUser", "false", "guest", "n/a", "nan",
    "nil", "none", "null", "undefined", "unknown",
)
# fmt: on
FLOAT = re.compile(r"-?(?:(?:0|[1-9]\d*)[.,](?:00?|0{4,})|\d[.,](\d+)[eE]\+?(\d{1,3}))", re.ASCII)
BLOCK_HEADER = struct.Struct("<qqiB3x")
SHARED = "time_us, skew_us, received_us, serial, commit_number, import_id"
# Each table of standing rows, its own columns, and what the history takes of them.
RECORDS = {
    "quantab_events": ("value, dimensions", "value, dimensions"),
    "quantab_exposures": ("variant", "NULL, variant"),
}


def upgrade() -> None:
    _add_kinds()
    # For each kind, the keys that change in rows, and what they become: 0 for no id.
    split = _split()
    mended = _mend()
    # NA is no id beside another. If it was split, the rows still have its first key as both kinds.
    beside = _run("SELECT min(user_key) FROM quantab_users WHERE external_id = 'NA'").scalar() or 0
    keys = [
        mended[USER],
        {old: mended[ANONYMOUS].get(new, new) for old, new in split.items()} | mended[ANONYMOUS],
    ]
    if any(mended) or beside:
        # The numbers change, so the monitor must look again.
        _run("UPDATE quantab_counter SET commit_number = commit_number + 1")
        _run("UPDATE quantab_streams SET last_commit = (SELECT commit_number FROM quantab_counter)")
        _run("DELETE FROM quantab_changes")
        _run(f"INSERT INTO quantab_changes SELECT id, {-(2**31)}, last_commit FROM quantab_streams")
    if any(keys) or beside:
        _rekey_rows(keys, beside)
        _rekey_blocks(keys, beside)
    _mend_rejects()


def _run(sql: str, values: Any = None) -> Any:
    return op.get_bind().execute(sa.text(sql), values)


def _keys_in(column: str) -> str:
    tables = (*RECORDS, "quantab_history", "quantab_links")
    selects = (f"SELECT {column} AS k FROM {table} WHERE {column} IS NOT NULL" for table in tables)
    return f"SELECT k FROM ({' UNION '.join(selects)}) AS used"


def _add_kinds() -> None:
    _run("CREATE TEMPORARY TABLE quantab_old_users AS SELECT * FROM quantab_users")
    _run("CREATE TEMPORARY TABLE quantab_old_tombstones AS SELECT * FROM quantab_tombstones")
    op.drop_table("quantab_users")
    op.drop_table("quantab_tombstones")
    op.create_table(
        "quantab_users",
        sa.Column("user_key", BigKey, autoincrement=False, nullable=False),
        sa.Column("external_id", Id, nullable=False),
        sa.Column("kind", sa.SmallInteger(), nullable=False),
        sa.PrimaryKeyConstraint("user_key", name="pk_quantab_users"),
        sa.UniqueConstraint("external_id", "kind", name="uq_quantab_users_external_id"),
    )
    op.create_table(
        "quantab_tombstones",
        sa.Column("digest", Id, nullable=False),
        sa.Column("kind", sa.SmallInteger(), nullable=False),
        sa.Column("erased_us", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("digest", "kind", name="pk_quantab_tombstones"),
    )
    _run(
        f"INSERT INTO quantab_users SELECT user_key, external_id, CASE WHEN k IS NULL THEN {ANONYMOUS} "
        f"ELSE {USER} END FROM quantab_old_users LEFT JOIN ({_keys_in('user_key')}) AS known ON k = user_key"
    )
    for kind in (USER, ANONYMOUS):
        _run(f"INSERT INTO quantab_tombstones SELECT digest, {kind}, erased_us FROM quantab_old_tombstones")
    _run("DROP TABLE quantab_old_users")
    _run("DROP TABLE quantab_old_tombstones")


def _split() -> dict[int, int]:
    """Give each user id that was an anonymous id too a second key. They keep their order."""
    both = _run(
        f"SELECT user_key, external_id FROM quantab_users WHERE kind = {USER} "
        f"AND user_key IN ({_keys_in('anonymous_key')}) ORDER BY user_key"
    ).all()
    last = _run("SELECT last_user_key FROM quantab_counter").scalar_one()
    split = {old: new for new, (old, _) in enumerate(both, last + 1)}
    if both:
        added = [{"key": split[old], "text": text} for old, text in both]
        _run(f"INSERT INTO quantab_users VALUES (:key, :text, {ANONYMOUS})", added)
        _run(f"UPDATE quantab_counter SET last_user_key = {last + len(both)}")
    return split


def _whole_number(text: str) -> str | None:
    """The whole number that a float printed in full, if the text is one."""
    if not (match := FLOAT.fullmatch(text)) or (match[1] and len(match[1]) < int(match[2])):
        return None
    number = Decimal(text.replace(",", "."))
    return str(int(number)) if number == int(number) and -(2**53) < number < 2**53 else None


def _mend() -> list[dict[int, int]]:
    """Respell or drop ids, and return the keys that change."""
    salt = _run("SELECT salt FROM quantab_counter").scalar_one()
    mended: list[dict[int, int]] = [{}, {}]
    odd = sa.text(
        "SELECT user_key, external_id, kind FROM quantab_users "
        "WHERE external_id IN :nobody OR external_id LIKE '%.%' OR external_id LIKE '%,%'"
    ).bindparams(sa.bindparam("nobody", NOBODY, expanding=True))
    for key, text, kind in op.get_bind().execute(odd).all():
        if text in NOBODY:
            # Its row in the table of users stays, as the owner of the rows that have no other id.
            mended[kind][key] = 0
        elif number := _whole_number(text):
            this = {"key": key, "text": number, "kind": kind}
            same = "SELECT user_key FROM quantab_users WHERE external_id = :text AND kind = :kind"
            digest = hashlib.sha256(f"{salt}{number}".encode()).hexdigest()
            if other := _run(same, this).scalar():
                mended[kind][key] = other
                _run("DELETE FROM quantab_users WHERE user_key = :key", this)
            # Under the spelling that was erased, the id would be let in again.
            elif not _run("SELECT 1 FROM quantab_tombstones WHERE digest = :it", {"it": digest}).first():
                _run("UPDATE quantab_users SET external_id = :text WHERE user_key = :key", this)
    return mended


def _rekey_rows(keys: Sequence[dict[int, int]], beside: int) -> None:
    _run("CREATE TEMPORARY TABLE quantab_rekeyed (was BIGINT, kind INT, now BIGINT, PRIMARY KEY (was, kind))")
    pairs = [
        {"was": was, "kind": kind, "now": now}
        for kind in (USER, ANONYMOUS)
        for was, now in keys[kind].items()
    ]
    if pairs:
        _run("INSERT INTO quantab_rekeyed VALUES (:was, :kind, :now)", pairs)

    def rekeyed(column: str, kind: int, other: str) -> str:
        found = f"(SELECT now FROM quantab_rekeyed WHERE was = {column} AND kind = {kind})"
        real = f"{other} NOT IN (SELECT was FROM quantab_rekeyed WHERE now = 0)"
        return (
            f"CASE WHEN {column} = {beside} AND {other} IS NOT NULL AND {real} THEN NULL "
            f"ELSE nullif(coalesce({found}, {column}), 0) END"
        )

    user, anonymous = (
        rekeyed("user_key", USER, "anonymous_key"),
        rekeyed("anonymous_key", ANONYMOUS, "user_key"),
    )
    owner = f"coalesce({user}, {anonymous}, owner_key)"
    changes = (
        f"coalesce({user}, 0) <> coalesce(user_key, 0) "
        f"OR coalesce({anonymous}, 0) <> coalesce(anonymous_key, 0)"
    )
    _run(
        f"UPDATE quantab_history SET owner_key = {owner}, user_key = {user}, anonymous_key = {anonymous} "
        f"WHERE {changes}"
    )
    for table, (own, _) in RECORDS.items():
        _run(
            f"CREATE TEMPORARY TABLE quantab_moved AS SELECT stream_id, {owner} AS owner_key, identity, "
            f"{user} AS user_key, {anonymous} AS anonymous_key, {SHARED}, {own} FROM {table} WHERE {changes}"
        )
        _run(f"DELETE FROM {table} WHERE {changes}")
        _put_back(table)
    _run(
        f"CREATE TEMPORARY TABLE quantab_relinked AS SELECT {user} AS u, {anonymous} AS a "
        f"FROM quantab_links WHERE {changes}"
    )
    _run(f"DELETE FROM quantab_links WHERE {changes}")
    _run(
        "INSERT INTO quantab_links SELECT u, a FROM quantab_relinked WHERE u > 0 AND a > 0 "
        "ON CONFLICT DO NOTHING"
    )
    _run("DROP TABLE quantab_relinked")
    _run("DROP TABLE quantab_rekeyed")


def _put_back(table: str) -> None:
    """Insert the moved rows. Where one event was stored under two spellings, its latest version stands."""
    own, for_history = RECORDS[table]
    key, ids = "stream_id, owner_key, identity", "user_key, anonymous_key"
    rivals = f"FROM {table} WHERE ({key}) IN (SELECT {key} FROM quantab_moved)"
    _run(f"INSERT INTO quantab_moved SELECT {key}, {ids}, {SHARED}, {own} {rivals}")
    _run(f"DELETE {rivals}")
    _run(
        "CREATE TEMPORARY TABLE quantab_ranked AS SELECT *, row_number() OVER versions AS place, "
        f"max(time_us - skew_us) OVER versions - (time_us - skew_us) > {FORTNIGHT_US} AS apart "
        "FROM quantab_moved "
        f"WINDOW versions AS (PARTITION BY {key} ORDER BY time_us - skew_us DESC, serial DESC)"
    )
    _run(
        f"INSERT INTO {table} ({key}, {ids}, {SHARED}, {own}) SELECT stream_id, owner_key, CASE WHEN apart "
        f"THEN identity || '\x01' || place ELSE identity END, {ids}, {SHARED}, {own} FROM quantab_ranked "
        "WHERE place = 1 OR apart"
    )
    lost = "FROM quantab_ranked WHERE place > 1 AND NOT apart"
    _run(
        f"INSERT INTO quantab_history ({key}, {ids}, {SHARED}, value, label, retired_commit) SELECT {key}, "
        f"{ids}, {SHARED}, {for_history}, (SELECT commit_number FROM quantab_counter) {lost}"
    )
    days: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for stream_id, time_us, serial in _run(f"SELECT stream_id, time_us, serial {lost}"):
        days.setdefault((stream_id, time_us // 86_400_000_000), []).append((time_us, serial))
    for (stream_id, day), rows in days.items():
        _retract(stream_id, day, *np.array(rows, np.int64).T)
    _run("DROP TABLE quantab_ranked")
    _run("DROP TABLE quantab_moved")


def _retract(stream_id: int, day: int, times: Any, serials: Any) -> None:
    block = {
        "stream": stream_id,
        "day": day,
        "rows": len(times),
        "first": int(times.min()),
        "last": int(times.max()),
    }
    blobs = {
        "times": _pack(times),
        "serials": _pack(serials),
        "empty": _pack(times[:0]),
        "labels": b"\2\0\0\0{}",
    }
    _run(
        "INSERT INTO quantab_blocks (stream_id, day, retraction, rows, first_us, last_us, "
        "times, serials, labels, users, anonymous, amounts) VALUES (:stream, :day, TRUE, :rows, :first, "
        ":last, :times, :serials, :labels, :empty, :empty, :empty)",
        block | blobs,
    )
    _run("UPDATE quantab_streams SET rows = rows - :rows WHERE id = :stream", block)


def _rekey_blocks(keys: Sequence[dict[int, int]], beside: int) -> None:
    size = _run("SELECT last_user_key FROM quantab_counter").scalar_one() + 1
    tables = [np.arange(size), np.arange(size)]
    for table, changed in zip(tables, keys, strict=True):
        table[list(changed)] = list(changed.values())
    for block_id in _run("SELECT id FROM quantab_blocks WHERE NOT retraction").scalars().all():
        this = {"id": block_id}
        old = [
            _unpack(blob)
            for blob in _run("SELECT users, anonymous FROM quantab_blocks WHERE id = :id", this).one()
        ]
        found = [table[column] for table, column in zip(tables, old, strict=True)]
        new = [
            np.where((old[kind] == beside) & (found[1 - kind] != 0), 0, found[kind])
            for kind in (USER, ANONYMOUS)
        ]
        if not np.array_equal(old, new):
            blobs = {"users": _pack(new[USER]), "anonymous": _pack(new[ANONYMOUS])}
            _run(
                "UPDATE quantab_blocks SET users = :users, anonymous = :anonymous WHERE id = :id",
                this | blobs,
            )


def _pack(values: Any) -> bytes:
    base = int(values.min()) if len(values) else 0
    offsets = values - base
    width = next(width for width in (1, 2, 4, 8) if int(offsets.max(initial=0)) < 256**width)
    return BLOCK_HEADER.pack(base, 1, len(values), width) + bytes(offsets.astype(f"<u{width}").tobytes())


def _unpack(blob: bytes) -> Any:
    base, scale, count, width = BLOCK_HEADER.unpack_from(blob)
    offsets = np.frombuffer(blob, f"<u{width}", count, BLOCK_HEADER.size) if width else np.zeros(count)
    return offsets.astype(np.int64) * scale + base


def _mend_rejects() -> None:
    for column in ("user_id", "anonymous_id"):
        rejects = _run(f"SELECT id, {column} FROM quantab_rejects WHERE {column} IS NOT NULL")
        mended = [
            {"id": reject_id, "text": new}
            for reject_id, text in rejects
            if (new := None if text in NOBODY else _whole_number(text) or text) != text
        ]
        if mended:
            _run(f"UPDATE quantab_rejects SET {column} = :text WHERE id = :id", mended)
