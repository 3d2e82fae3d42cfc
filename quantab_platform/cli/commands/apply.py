"""`quantab apply`."""

from pathlib import Path
from typing import Annotated

import typer

from quantab_platform.cli.common import JsonOption, open_platform, print_json, say
from quantab_platform.cli.definitions import print_notes
from quantab_platform.domain.text import counted

app = typer.Typer()


@app.command()
def apply(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml", help="The definitions.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would change, and stop.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Make the store match a TOML file of definitions.

    Either the whole file is applied or none of it. A stop, ramp or phase is never undone, and definitions
    that the file does not mention are left alone.
    """
    with open_platform() as platform:
        applied = platform.apply(file, dry_run=dry_run)
    if as_json:
        print_json(applied)
        return
    for change in applied.definitions:
        say(f"{change.action:<9}  {change.kind} {change.name}")
        for difference in change.differences:
            say(f"{'':<11}  {difference}")
        print_notes(f"{change.name}: {note}" for note in change.notes)
    count = f"{applied.changed} of {counted(len(applied.definitions), 'definition')}"
    say(f"Dry run: {count} would change. Nothing was stored." if dry_run else f"Changed {count}.")
