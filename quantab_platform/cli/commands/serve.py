"""`quantab serve`: the collector and the pages, with a monitor beside them."""

from contextlib import ExitStack
from typing import Annotated

import typer

from quantab_platform.cli.common import log_to_stderr, open_platform, warn

app = typer.Typer()


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 is every one.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port. 0 takes any free one.")] = 8000,
    scheduler: Annotated[bool, typer.Option(help="Also run the jobs of `quantab monitor`.")] = True,
    heartbeat_url: Annotated[
        str | None,
        typer.Option(envvar="QUANTAB_HEARTBEAT_URL", metavar="URL", help="As for `quantab monitor`."),
    ] = None,
    country_header: Annotated[
        str | None,
        typer.Option(
            envvar="QUANTAB_COUNTRY_HEADER",
            metavar="NAME",
            help="The header in which your proxy gives a visitor's country, such as CF-IPCountry.",
        ),
    ] = None,
) -> None:
    """Run the collector, the scheduler and the pages.

    SIGTERM or Ctrl-C stops it once the requests in flight have been answered.
    """
    from quantab_platform.cli.monitor_process import monitoring
    from quantab_platform.server import create_app
    from quantab_platform.server import serve as runner
    from quantab_platform.server.first_steps import command

    log_to_stderr()
    with open_platform() as platform, runner.listen(host, port) as listener, ExitStack() as cleanup:
        platform.store.require(create=True)
        application = create_app(platform, country_header=country_header)
        if scheduler:
            cleanup.enter_context(monitoring(platform, heartbeat_url, application.registry))
        warn(f"Listening on {runner.address(listener)} with the store {platform.store.where}")
        scopes = {key.scope for key in platform.keys.list() if key.revoked_at is None}
        # This terminal is taken, so these are typed in another, perhaps in another folder.
        create = f"{command(platform.store)} key create"
        if not scopes & {"read", "admin"}:
            warn(f"To open the pages, make a read key as their password:\n  {create} read-pages --scope read")
        if "write" not in scopes:
            warn(f"To send events, make a write key:\n  {create} send-events")
        runner.run(application, listener)
    warn("Stopped.")
