"""What the commands that edit definitions share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from inspect import Parameter, signature
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantab_platform.cli.common import print_json, print_table, warn
from quantab_platform.domain.text import check_choice, parse_pairs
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


def option(usage: str, kind: Any, text: str, name: str = "") -> Parameter:
    """An option such as `--cap VALUE`. `name` is the catalog's for it, where that is not the flag's.

    A `bool` also gets its `--no-` flag, and a `dict` is typed as repeated NAME=VALUE pairs.
    """
    flag, _, metavar = usage.partition(" ")
    word = flag.removeprefix("--")
    flags = f"{flag}/--no-{word}" if kind is bool else flag
    declared = typer.Option(None, flags, metavar=metavar or None, help=text)
    return Parameter(
        name or word.replace("-", "_"), Parameter.KEYWORD_ONLY, default=declared, annotation=kind
    )


def takes(options: Sequence[Parameter]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these options, unless it declares them itself. Its `**options` gets those typed."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**values: Any) -> None:
            typed = {name: value for name, value in values.items() if value is not None}
            for name in typed.keys() & {each.name for each in options if each.annotation is dict}:
                typed[name] = parse_pairs(f"entry of `{name}`", typed[name])
            command(**typed)

        own = signature(command).parameters
        added = [
            each.replace(annotation=(list[str] if each.annotation is dict else each.annotation) | None)
            for each in options
            if each.name not in own
        ]
        # Positional, then keyword-only, then `**options`, which typer must not see.
        ordered = sorted([*added, *own.values()], key=lambda each: each.kind)
        vars(run)["__signature__"] = signature(command).replace(parameters=ordered[:-1])
        return run

    return decorate


def changes(
    options: Mapping[str, Any], clear: Sequence[str] | None, empty: Mapping[str, Any]
) -> dict[str, Any]:
    """The typed options, with the `empty` value of each one that `--clear` names."""
    cleared = {}
    for name in clear or ():
        check_choice("option to clear", name, empty)
        if (field := name.replace("-", "_")) in options:
            raise typer.BadParameter(f"--{name} cannot be both given and cleared.")
        cleared[field] = empty[name]
    if not options and not clear:
        raise typer.BadParameter("Give at least one option to change.")
    return {**options, **cleared}


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        warn(f"Note: {note}")


def print_history(revisions: Sequence["Revision"], as_json: bool) -> None:
    if as_json:
        print_json({"versions": revisions})
        return
    rows: list[Sequence[object]] = []
    for revision in revisions:
        version = revision.version
        first, *others = revision.differences or ("registered",)
        rows.append((version.number, brief_time(version.changed_at), version.author, version.note, first))
        rows += [(" ", " ", " ", " ", difference) for difference in others]
    print_table(("version", "time", "who", "by", "change"), rows, empty="It has never been registered.")
