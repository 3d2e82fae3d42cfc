"""What the commands that edit definitions share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantab_platform.cli.common import print_table, warn
from quantab_platform.domain.text import check_choice
from quantab_platform.domain.times import brief_time

if TYPE_CHECKING:
    from quantab_platform.catalog.descriptions import Revision

CorrectOption = Annotated[
    str | None,
    typer.Option(
        metavar="REASON",
        help="Mend a definition that was wrong from the start, although there is data. The reason is kept.",
    ),
]


def given(**options: Any) -> dict[str, Any]:
    """The options that were typed. Typer gives None for the others."""
    return {name: value for name, value in options.items() if value is not None}


def changes(
    options: Mapping[str, Any], clear: Sequence[str] | None, empty: Mapping[str, Any]
) -> dict[str, Any]:
    """The typed options, with the `empty` value of each one that `--clear` names."""
    for name in clear or ():
        check_choice("option to clear", name, empty)
        if name in options:
            raise typer.BadParameter(f"--{name} cannot be both given and cleared.")
    if not options and not clear:
        raise typer.BadParameter("Give at least one option to change.")
    return {**options, **{name: empty[name] for name in clear or ()}}


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        warn(f"Note: {note}")


def print_history(revisions: Sequence["Revision"]) -> None:
    rows: list[Sequence[object]] = []
    for revision in revisions:
        version = revision.version
        first, *others = revision.differences or ("registered",)
        rows.append((version.number, brief_time(version.changed_at), version.note, first))
        rows += [(" ", " ", " ", difference) for difference in others]
    print_table(("version", "time", "by", "change"), rows, empty="It has never been registered.")
