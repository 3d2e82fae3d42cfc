"""What the commands that read files share: their options."""

from typing import Annotated, Literal

import typer

ColumnOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="OURS=THEIRS",
        help="Read a field from another column, as in user_id=visitor or value=data.value. Repeatable.",
    ),
]
RowPerUserOption = Annotated[
    bool, typer.Option("--row-per-user", help="For a file without ids, in which no user has two rows.")
]
DateOrderOption = Annotated[
    Literal["dmy", "mdy", "ymd"] | None,
    typer.Option(help="How to read dates like 03/04/2026, when the file leaves it open."),
]
DecimalOption = Annotated[
    Literal["point", "comma"] | None,
    typer.Option(help="The decimal mark, when values like 1,234 leave it open."),
]
EncodingOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="For text that is not UTF-8, UTF-16 or Windows-1252.")
]
SheetOption = Annotated[str | None, typer.Option(metavar="NAME", help="The sheet of a workbook to read.")]
