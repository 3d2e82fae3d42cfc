"""What pinning a release takes: a store as text, commands on a fixed clock, and comparing their outputs.

The release's own code runs this too, so it uses no more of the package than `Platform` and the command.
"""

import base64
import csv
import json
import shlex
from functools import partialmethod
from math import isclose
from unittest import mock

import sqlalchemy as sa
from typer.testing import CliRunner

from quantab_platform import History, Platform, Sample, compare
from quantab_platform.cli.main import app

VERSION_TABLE = "quantab_alembic_version"
# Last bits differ by CPU and by the order of a sum, and tail probabilities magnify that.
ROUNDING = 1e-7
# How far ordinary data's numbers may move with a method's version, before the change must be named.
REVISED = 0.01


def write_lines(path, documents):
    lines = (
        json.dumps(each, separators=(",", ":"), ensure_ascii=False, allow_nan=False) for each in documents
    )
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")


def read_lines(path):
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def tables(connection):
    """The tables as the database describes them, each after those that it refers to."""
    found = sa.MetaData()
    found.reflect(connection)
    for column in (column for table in found.tables.values() for column in table.c):
        if isinstance(column.type, sa.JSON):
            column.type = sa.JSON(none_as_null=True)
    return [table for table in found.sorted_tables if table.name != VERSION_TABLE]


def dump(engine, folder):
    """Write a file for each table: a line of column names, then a line for each row, with blobs in base64."""
    folder.mkdir(exist_ok=True)
    with engine.connect() as connection:
        for table in tables(connection):
            rows = [
                [base64.b64encode(cell).decode() if isinstance(cell, bytes) else cell for cell in row]
                for row in connection.execute(table.select().order_by(*table.primary_key))
            ]
            write_lines(folder / f"{table.name}.jsonl", [table.c.keys(), *rows])


def load(url, folder, revision):
    """Make an empty database hold a dump, at the revision that it was taken at."""
    with Platform(url) as platform:
        platform.store.upgrade(revision)
        with platform.store.engine.begin() as connection:
            for table in tables(connection):
                if not (path := folder / f"{table.name}.jsonl").exists():
                    continue
                names, *rows = read_lines(path)
                connection.execute(table.delete())
                connection.execute(table.insert(), [_row(table, names, cells) for cells in rows])
                if (
                    connection.dialect.name == "postgresql"
                    and (key := table.autoincrement_column) is not None
                ):
                    sequence = sa.func.pg_get_serial_sequence(table.name, key.name)
                    connection.execute(sa.select(sa.func.setval(sequence, sa.func.max(key))))


def _row(table, names, cells):
    return {
        name: base64.b64decode(cell) if isinstance(table.c[name].type, sa.LargeBinary) else cell
        for name, cell in zip(names, cells, strict=True)
    }


def run(url, now, command):
    """Run `quantab COMMAND --json` as if the time were `now`, and give its exit code and its document."""
    with mock.patch.object(Platform, "__init__", partialmethod(Platform.__init__, clock=lambda: now)):
        done = CliRunner().invoke(app, ["--db", url, *shlex.split(command), "--json"], catch_exceptions=False)
    assert done.stdout, f"quantab {command}: {done.stderr}"
    return {"command": command, "exit_code": done.exit_code, "output": json.loads(done.stdout)}


def compared(path, statistic, options, *, grid=None, history=False):
    """Give `compare`'s result for a file of samples, whose values are first rounded to `grid`."""
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))

    def events(variant, period):
        chosen = [row for row in rows if (row["variant"], row["period"]) == (variant, period)]
        values = [float(row["value"]) for row in chosen]
        return [row["user_id"] for row in chosen], [round(v / grid) * grid if grid else v for v in values]

    arms = [
        Sample(*events(variant, "during"), history=History(*events(variant, "before")) if history else None)
        for variant in "ab"
    ]
    return json.loads(json.dumps(compare(*arms, statistic, **options).to_dict()))


def losses(pinned, found, ignore=(), path="", rounding=ROUNDING):
    """Describe each value of `pinned` that `found` lacks or has changed. `found` may have more keys."""
    if isinstance(pinned, dict) and isinstance(found, dict):
        if _version(pinned) != _version(found):
            rounding, ignore = REVISED, {*ignore, "version"}
        for key in (key for key in pinned if key not in ignore):
            if key in found:
                yield from losses(pinned[key], found[key], ignore, f"{path}.{key}", rounding)
            else:
                yield f"{path}.{key} is gone"
    elif isinstance(pinned, list) and isinstance(found, list) and len(pinned) == len(found):
        for place, pair in enumerate(zip(pinned, found, strict=True)):
            yield from losses(*pair, ignore, f"{path}[{place}]", rounding)
    elif not _same(pinned, found, rounding):
        yield f"{path} was {pinned!r:.300}, and is {found!r:.300}"


def _version(result):
    return result["method"].get("version") if isinstance(result.get("method"), dict) else None


def _same(pinned, found, rounding):
    kinds = {type(pinned), type(found)}
    if float in kinds and kinds <= {int, float}:
        return isclose(pinned, found, rel_tol=rounding, abs_tol=1e-12)
    return len(kinds) == 1 and pinned == found
