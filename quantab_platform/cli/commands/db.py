"""`quantab db`: upgrade, inspect, check, back up, copy and prune the store."""

from pathlib import Path
from typing import Annotated

import typer

from quantab_platform.cli.common import (
    ExitCode,
    JsonOption,
    finish,
    open_platform,
    print_fields,
    print_json,
    print_table,
    progress,
    say,
)
from quantab_platform.domain.text import counted, shell_word

app = typer.Typer(help="Upgrade, check and back up the store.")


@app.command()
def upgrade(as_json: JsonOption = False) -> None:
    """Create the store, or bring it to this release's schema."""
    with open_platform() as platform:
        done = platform.db.upgrade()
    if as_json:
        print_json(done)
    elif done.previous is None:
        say(f"Created a store at {platform.store.where}.")
    elif done.previous == done.revision:
        say(f"The store is up to date (schema {done.revision}).")
    else:
        say(f"Upgraded the store from schema {done.previous} to {done.revision}.")


@app.command()
def status(as_json: JsonOption = False) -> None:
    """Show the schema, the last commit, and the rows of each metric and experiment."""
    with open_platform() as platform:
        contents = platform.db.status()
    if as_json:
        print_json(contents)
        return
    print_fields({"Store": contents.url, "Schema": contents.revision, "Commit": contents.commit})
    say()
    rows = [list(stream.values()) for stream in contents.to_dict()["streams"]]
    print_table(["Kind", "Name", "Rows", "Newest"], rows, empty="No events or exposures yet.")


@app.command()
def check(
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Rebuild the blocks that differ, from the rows.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Compare the column blocks with the rows. Exits 3 if they differ."""
    with open_platform() as platform, progress("Checking"):
        found = platform.db.check(rebuild=rebuild)
    if as_json:
        print_json(found)
    else:
        rows = [
            (s.kind, s.name, s.rows, f"rebuilt ({s.problem})" if s.rebuilt else s.problem or "ok")
            for s in found.streams
        ]
        print_table(["Kind", "Name", "Rows", "Blocks"], rows, empty="No events or exposures yet.")
        if found.file_damage:
            say(f"The database file is damaged: {found.file_damage[0]}\nRestore a backup.")
        elif not found.ok:
            say("Run `quantab db check --rebuild` to make the blocks again from the rows.")
    finish(ExitCode.OK if found.ok else ExitCode.FOUND_PROBLEM)


@app.command()
def backup(file: Annotated[Path, typer.Argument(help="The file to write. It must not exist.")]) -> None:
    """Take a consistent copy of a SQLite store, even while it is in use."""
    with open_platform() as platform, progress("Copying"):
        platform.db.backup(file)
    say(f"Wrote {file}. It is a whole store: open it with --db {shell_word(f'sqlite:///{file}')}.")


@app.command()
def copy(url: Annotated[str, typer.Argument(help="An empty SQLite or PostgreSQL database.")]) -> None:
    """Copy the whole store, definitions, keys and results included, to another database."""
    with open_platform() as platform, progress("Copying") as update:
        rows = platform.db.copy(url, lambda done: update(done, None))
    say(f"Copied {rows:,} rows. Point --db or QUANTAB_DATABASE_URL at the new store.")


@app.command()
def prune(as_json: JsonOption = False) -> None:
    """Delete data older than the configured retention, except what an experiment still needs."""
    with open_platform() as platform, progress("Pruning"):
        expired = platform.db.prune()
    if as_json:
        print_json(expired)
    elif expired.retention is None:
        say("Retention is off, so nothing was deleted. Set `retention` in a config file, and apply it.")
    else:
        say(
            f"Deleted {counted(expired.events, 'event')}, {counted(expired.exposures, 'exposure')} "
            f"and {counted(expired.rejects, 'reject')}."
        )
        if expired.kept_for:
            say(f"Data older than {expired.retention} stays for: {', '.join(expired.kept_for)}.")
