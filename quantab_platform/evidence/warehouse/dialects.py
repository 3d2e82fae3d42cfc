"""The little that differs between the engines. Every query is otherwise written once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from quantab_platform.store import postgres

Expression: TypeAlias = sa.ColumnElement[Any]
Query: TypeAlias = sa.Select[*tuple[Any, ...]]
ColumnKind: TypeAlias = Literal["text", "number", "naive time", "zoned time", "other"]

HASH_RANGE = 2**32


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How to connect to an engine. `kinds` is keyed by the driver's column types, less any precision."""

    install: str
    connect_arguments: Callable[[sa.URL], dict[str, Any]]
    options: Mapping[str, Any] = field(default_factory=dict)
    settings: tuple[str, ...] = ()
    kinds: Mapping[str, ColumnKind]


def _trino_arguments(url: sa.URL) -> dict[str, Any]:
    # Trino takes credentials only over TLS, and its dialect would choose that for port 443 alone.
    has_credentials = url.password or url.query.keys() & {"access_token", "cert"}
    scheme = url.query.get("http_scheme", "https" if has_credentials else None)
    return {"timezone": "UTC", "http_scheme": scheme}


def _unless_set(timeout: str, value: str) -> str:
    """SQL that sets a timeout for the transaction, unless the server, the role or the URL has one."""
    return f"SELECT set_config('{timeout}', '{value}', true) WHERE current_setting('{timeout}') = '0'"


# Sessions run in UTC, which makes a time without a zone mean what it does in a file.
DIALECTS = {
    "postgresql": Dialect(
        install="Start the URL with postgresql:// to use the driver that comes with quantab.",
        connect_arguments=lambda url: postgres.connect_arguments(url, prepare_threshold=None),
        options={"isolation_level": "REPEATABLE READ", "postgresql_readonly": True},
        settings=(
            "SET LOCAL TIME ZONE 'UTC'",
            "SET LOCAL extra_float_digits = 3",
            # Compiling a statement's many small aggregates can take longer than running them.
            "SET LOCAL jit = off",
            # A new experiment is missing from the planner's statistics, so it expects next to no users.
            "SET LOCAL enable_nestloop = off",
            _unless_set("lock_timeout", "5s"),
            # By then its job has been given up. And a frozen reader's locks would hold up the tables' owner.
            _unless_set("statement_timeout", "2h"),
            _unless_set("idle_in_transaction_session_timeout", "2h"),
        ),
        kinds={
            **dict.fromkeys(("25", "1043"), "text"),
            **dict.fromkeys(("20", "21", "23", "700", "701", "1700"), "number"),
            "1114": "naive time",
            "1184": "zoned time",
        },
    ),
    "trino": Dialect(
        install="Install it with `pip install 'quantab-platform[trino]'`.",
        connect_arguments=_trino_arguments,
        kinds={
            "varchar": "text",
            **dict.fromkeys(
                ("tinyint", "smallint", "integer", "bigint", "real", "double", "decimal"), "number"
            ),
            "timestamp": "naive time",
            "timestamp with time zone": "zoned time",
        },
    ),
}


class SortedArray(FunctionElement[Any]):
    """The aggregate `SortedArray(value, condition)`: the values that meet it in rising order, or null."""

    inherit_cache = True


class Within(FunctionElement[Any]):
    """`Within(array, low, high)`: the elements from low to high, in their order."""

    inherit_cache = True


class Microseconds(FunctionElement[int]):
    """A timestamp as microseconds since the epoch. A double holds them exactly until the year 2100."""

    inherit_cache = True
    type = sa.BigInteger()


class Hash(FunctionElement[int]):
    """The first 32 bits of the MD5 of some text, so that every engine samples the same users."""

    inherit_cache = True
    type = sa.BigInteger()


_SPELLINGS: dict[type, dict[str, str]] = {
    SortedArray: {
        "postgresql": "array_agg({0} ORDER BY {0}) FILTER (WHERE {1})",
        "trino": "array_sort(array_agg({0}) FILTER (WHERE {1}))",
    },
    Within: {
        "postgresql": "ARRAY(SELECT x FROM unnest({0}) AS x WHERE x BETWEEN {1} AND {2})",
        "trino": "filter({0}, x -> x BETWEEN {1} AND {2})",
    },
    Microseconds: {
        "postgresql": "CAST(date_part('epoch', {0}) * 1000000 AS bigint)",
        "trino": "CAST(to_unixtime({0}) * 1000000 AS bigint)",
    },
    Hash: {
        "postgresql": "CAST(CAST('x' || substr(md5({0}), 1, 8) AS bit(32)) AS bigint)",
        "trino": "from_base(substr(to_hex(md5(to_utf8({0}))), 1, 8), 16)",
    },
}


def _spell(function: FunctionElement[Any], compiler: SQLCompiler, **options: Any) -> str:
    arguments = [compiler.process(argument, **options) for argument in function.clauses]
    return _SPELLINGS[type(function)][compiler.dialect.name].format(*arguments)


for _function in _SPELLINGS:
    compiles(_function, *DIALECTS)(_spell)


def double(number: float) -> Expression:
    return sa.literal(float(number), sa.Double())


def only(aggregate: FunctionElement[Any], condition: Expression) -> Expression:
    """An aggregate over the rows that meet a condition."""
    return aggregate.filter(condition)


def count_if(condition: Expression) -> Expression:
    return only(sa.func.count(), condition)


def bucket(value: Expression, edges: Expression) -> Expression:
    """How many of an array's rising, finite edges are at or below a value."""
    return sa.func.width_bucket(value, edges, type_=sa.Integer())


def text_before(text: Expression, mark: str) -> Expression:
    """Text up to its first `mark`, or all of it."""
    return sa.func.split_part(text, mark, 1)


def quotient(dividend: Expression, divisor: Expression) -> Expression:
    """The whole part of one positive integer over another."""
    return dividend.self_group().op("/")(divisor.self_group())


def by_arm(arm: Expression, choices: Mapping[int, Expression]) -> Expression:
    return sa.case(dict(choices), value=arm)
