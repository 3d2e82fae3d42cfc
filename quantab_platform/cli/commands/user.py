"""`quantab user`: export or erase one person's data."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from quantab_platform.cli.common import JsonOption, open_platform, print_json, say, warn
from quantab_platform.errors import InputError

if TYPE_CHECKING:
    from quantab_platform.lifecycle.users import Erasure

app = typer.Typer(help="Export or erase one user's data.")

User = Annotated[str, typer.Argument(metavar="USER", help="A user id or an anonymous id.")]


@app.command()
def export(user: User, as_json: JsonOption = False) -> None:
    """Print, always as JSON, the user's events, exposures, replaced rows and rejects."""
    with open_platform() as platform:
        print_json(platform.users.export(user))


@app.command()
def erase(
    user: User,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete the user's data for good, and refuse any that arrives later."""
    with open_platform() as platform:
        if not yes:
            warn(f"This deletes {_describe(platform.users.preview(user))}. It cannot be undone.")
            if not sys.stdin.isatty():
                raise InputError("Nothing was erased. Add --yes to go ahead.")
            typer.confirm("Erase?", abort=True, err=True)
        erased = platform.users.erase(user)
    if as_json:
        print_json(erased)
        return
    say(f"Erased {_describe(erased)}. Later rows with these ids will be refused.")
    if erased.shared_ids:
        say(f"These ids were also used by someone else, and stay: {', '.join(erased.shared_ids)}.")


def _describe(erasure: "Erasure") -> str:
    return (
        f"{erasure.events:,} events, {erasure.exposures:,} exposures, {erasure.history:,} replaced rows "
        f"and {erasure.rejects:,} rejects of {', '.join(erasure.ids)}"
    )
