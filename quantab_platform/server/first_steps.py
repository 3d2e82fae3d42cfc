"""The commands that take a served store from empty to a first result."""

import os

from quantab_platform.domain.secrets import command_on
from quantab_platform.domain.times import iso
from quantab_platform.store.database import Store

_ROWS = (
    """awk 'BEGIN { print "user_id,experiment,variant,value"; for (u = 0; u < 4000; u++) """
    """print "example-" u ",example," (u % 2 ? "new," 800 * rand() : "old," 1000 * rand()) }' > example.csv"""
)


def command(store: Store) -> str:
    """How a command starts that reaches this store from another terminal, in any folder."""
    if store.path:
        return command_on(f"sqlite:///{store.path.resolve()}")
    url = store.engine.url.set(drivername=store.engine.url.get_backend_name())
    address = url.render_as_string(hide_password=False)
    # A password cannot be printed, so the environment is the better way to it.
    is_inherited = url.password and address == os.environ.get("QUANTAB_DATABASE_URL")
    return "quantab" if is_inherited else command_on(address)


def first_steps(store: Store) -> list[tuple[str, str]]:
    """Each step's purpose and command. The example has its own names, so it mixes with no real data."""
    now = iso(store.now().replace(microsecond=0))
    return [
        ("Register a metric.", "quantab metric add example_time --unit ms"),
        (
            "Register an experiment, with control first.",
            "quantab experiment create example --variant old --variant new --metric example_time:p90",
        ),
        ("Make a file with a row for each page load.", _ROWS),
        ("Load it.", f"quantab ingest events example.csv --metric example_time --timestamp {now}"),
        ("Read the result.", "quantab analyze example"),
    ]
