"""`quantab alerts`: list, show, acknowledge and test."""

from typing import Annotated

import typer

from quantab_platform.cli.common import (
    ExitCode,
    JsonOption,
    finish,
    open_platform,
    print_json,
    print_table,
    print_text,
    say,
)
from quantab_platform.domain.times import brief_time
from quantab_platform.reporting.terminal.layout import paragraphs
from quantab_platform.reporting.terminal.status import alert_table

app = typer.Typer(help="List, acknowledge and test alerts.")

AlertId = Annotated[int, typer.Argument(metavar="ID", help="The alert's number, from `quantab alerts list`.")]


@app.command("list")
def list_alerts(
    key: Annotated[str | None, typer.Argument(metavar="[KEY]", help="Only this experiment's alerts.")] = None,
    only_open: Annotated[bool, typer.Option("--open", help="Leave out those that are closed.")] = False,
    limit: Annotated[int, typer.Option(metavar="N", help="The number of alerts to show.")] = 100,
    as_json: JsonOption = False,
) -> None:
    """List the open alerts, then the others, newest first."""
    with open_platform() as platform:
        found = platform.alerts.list(key, only_open=only_open, limit=limit)
    if as_json:
        print_json({"alerts": found})
    else:
        print_text(paragraphs(alert_table(found)))


@app.command()
def show(alert_id: AlertId, as_json: JsonOption = False) -> None:
    """Show an alert in full, and what became of each message about it."""
    with open_platform() as platform:
        alert = platform.alerts.get(alert_id)
    if as_json:
        print_json(alert)
        return
    say(f"{alert.title}\n{alert.message}\n\nRaised at {brief_time(alert.opened_at)}. It is {alert.state}.")
    if alert.note:
        say(f"Note: {alert.note}")
    rows = [
        (each.destination, each.payload["type"], each.state, each.attempts, each.error)
        for each in alert.deliveries
    ]
    empty = "It was sent nowhere, as there were no destinations."
    print_table(("destination", "message", "state", "attempts", "error"), rows, empty=empty)


@app.command()
def ack(
    alert_id: AlertId,
    note: Annotated[str | None, typer.Option(metavar="TEXT", help="What was done about it.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Acknowledge an alert. That closes a breach; the other kinds close when their cause has gone."""
    with open_platform() as platform:
        alert = platform.alerts.acknowledge(alert_id, note)
    if as_json:
        print_json(alert)
    else:
        say(f"Alert {alert.id} is {alert.state}: {alert.title}")


@app.command("test")
def send_test(
    destination: Annotated[
        str | None, typer.Argument(metavar="[DESTINATION]", help="Its name. Default: every destination.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Send a test message now. Exits 1 if it does not arrive."""
    with open_platform() as platform:
        trials = platform.alerts.test(destination)
    if as_json:
        print_json({"destinations": trials})
    else:
        print_table(
            ("destination", "outcome"), [(each.destination, each.error or "Delivered.") for each in trials]
        )
    finish(ExitCode.FAILED if any(trial.error for trial in trials) else ExitCode.OK)
