"""`quantab export`: events and exposures as files."""

from pathlib import Path
from typing import Annotated

import typer

from quantab_platform.cli.common import JsonOption, open_platform, print_json, progress, say
from quantab_platform.domain.text import counted, shell_word

app = typer.Typer()


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(help="Where to write the files.")] = Path("quantab-export"),
    format: Annotated[str, typer.Option(help="parquet or jsonl.")] = "parquet",
    as_json: JsonOption = False,
) -> None:
    """Write all events and exposures to files that `ingest` reads back."""
    with open_platform() as platform, progress("Exporting") as update:
        done = platform.export(folder, format, lambda rows: update(rows, None))
    if as_json:
        print_json(done)
        return
    if not done.files:
        say("The store has no events or exposures, so no file was written.")
    for file in done.files:
        options = "".join(f" --dimension {name}" for name in file.dimensions)
        say(f"Wrote {counted(file.rows, file.kind.removesuffix('s'))}. Load them with:")
        # Said by itself, it is not given this command's --db: the files are for another store.
        say(f"  quantab ingest {file.kind} {shell_word(str(file.path))}{options}")
