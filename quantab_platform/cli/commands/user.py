"""`quantab user`: export or erase one person's data."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from quantab_platform.cli.common import JsonOption, open_platform, print_json, say, warn
from quantab_platform.domain.text import counted
from quantab_platform.errors import InputError

if TYPE_CHECKING:
    from quantab_platform.lifecycle.users import Erasure

app = typer.Typer(help="Export or erase one user's data.")

User = Annotated[str, typer.Argument(metavar="USER", help="A user id or an anonymous id.")]
Which = Annotated[
    Literal["user_id", "anonymous_id"] | None,
    typer.Option("--id", help="Which kind of id USER is. Needed when the store has it as both."),
]


@app.command()
def export(user: User, which: Which = None, as_json: JsonOption = False) -> None:
    """Print, always as JSON, the user's events, exposures, replaced rows and rejects."""
    with open_platform() as platform, platform.users.stream(user, id=which) as parts:
        # A line at a time, since a busy account's rows may not fit in memory.
        for number, (name, items) in enumerate(parts.items()):
            sys.stdout.write(f'{"," if number else "{"}\n  "{name}": [')
            sys.stdout.writelines(
                f"{',' if at else ''}\n    {json.dumps(item)}" for at, item in enumerate(items)
            )
            sys.stdout.write("\n  ]")
        sys.stdout.write("\n}\n")


@app.command()
def erase(
    user: User,
    which: Which = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete the user's data for good, and refuse any that arrives later."""
    with open_platform() as platform:
        if not yes:
            preview = platform.users.preview(user, id=which)
            warn("\n".join([f"This deletes {_describe(preview)}. It cannot be undone.", *_others(preview)]))
            if not sys.stdin.isatty():
                raise InputError("Nothing was erased. Add --yes to go ahead.")
            typer.confirm("Erase?", abort=True, err=True)
        erased = platform.users.erase(user, id=which)
    if as_json:
        print_json(erased)
        return
    say("\n".join([f"Erased {_describe(erased)}. Their later rows will be refused.", *_others(erased)]))
    if erased.waits_for_reader:
        say("Another program is still reading the store. The old pages are overwritten when it has finished.")


def _describe(erasure: "Erasure") -> str:
    kinds = {"user id": erasure.user_ids, "anonymous id": erasure.anonymous_ids}
    whose = " and ".join(f"{kind} {', '.join(ids)}" for kind, ids in kinds.items() if ids)
    return (
        f"{counted(erasure.events, 'event')}, {counted(erasure.exposures, 'exposure')}, "
        f"{counted(erasure.history, 'replaced row')} and {counted(erasure.rejects, 'reject')} of {whose}"
    )


def _others(erasure: "Erasure") -> list[str]:
    """What an erasure means for those who shared a device."""
    lines = []
    if erasure.shared_ids:
        lines.append(f"These ids were also used by someone else, and stay: {', '.join(erasure.shared_ids)}.")
    if erasure.other_users:
        lines.append(
            f"Users who logged in under that anonymous id: {erasure.other_users:,}. "
            f"Their {counted(erasure.other_rows, 'row')} with it will stay, less the id."
        )
    return lines
