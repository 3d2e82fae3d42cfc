"""`quantab key`."""

from typing import Annotated, Literal

import typer

from quantab_platform.cli.common import JsonOption, open_platform, print_json, print_table, say, warn
from quantab_platform.domain.key import DEFAULT_RATE
from quantab_platform.domain.times import brief_time

app = typer.Typer(help="Manage the keys that the collector, the pages and the API accept.")

_USES = {
    "write": "Send it as `Authorization: Bearer KEY`, or as data-key on the browser script.",
    "read": "Keep it secret. It is the password for the pages of `quantab serve`, with any user name.",
    "admin": "Keep it secret: it can ramp, stop and ship. Send it as `Authorization: Bearer KEY`.",
}


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="What the key is for, such as website.")],
    scope: Annotated[
        Literal["write", "read", "admin"],
        typer.Option(
            help="write sends events; read sees pages, gates and /metrics; admin also changes experiments."
        ),
    ] = "write",
    origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", help="Accept it only from this site, like https://example.com. Repeatable."
        ),
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Accept only events of this metric. Repeatable.")
    ] = None,
    rate: Annotated[int, typer.Option(help="The rows a second that it may send.")] = DEFAULT_RATE,
    as_json: JsonOption = False,
) -> None:
    """Make a key, and print it. It is stored hashed, so it cannot be shown again."""
    with open_platform() as platform:
        created = platform.keys.create(name, scope, origins=origin or (), metrics=metric or (), rate=rate)
    if as_json:
        print_json(created)
        return
    say(created.secret)
    warn(f"This is the {scope} key {name!r}. It will not be shown again. {_USES[scope]}")


@app.command("list")
def list_keys(as_json: JsonOption = False) -> None:
    """List the keys, without their secrets."""
    with open_platform() as platform:
        keys = platform.keys.list()
    if as_json:
        print_json({"keys": keys})
        return
    print_table(
        ["Name", "Scope", "Starts with", "Origins", "Metrics", "Rows/s", "Created", "Revoked"],
        [
            [
                key.name,
                key.scope,
                key.prefix,
                ", ".join(key.origins),
                ", ".join(key.metrics),
                key.rate if key.scope == "write" else None,
                brief_time(key.created_at),
                key.revoked_at and brief_time(key.revoked_at),
            ]
            for key in keys
        ],
        empty="No keys. Make one with `quantab key create NAME`.",
    )


@app.command()
def revoke(
    name: Annotated[str, typer.Argument(help="The key's name, or the key itself.")],
    as_json: JsonOption = False,
) -> None:
    """Revoke a key. Running collectors refuse it at once, and what it sent is kept."""
    with open_platform() as platform:
        key = platform.keys.revoke(name)
    if as_json:
        print_json(key)
    else:
        say(f"Revoked the key {key.name!r}.")
