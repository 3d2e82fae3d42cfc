"""A throwaway Trino cluster on loopback: a coordinator, a worker, and Parquet tables in a local folder."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import sqlalchemy as sa

PACKAGE = "trino-server=434"
VARIABLE = "QUANTAB_TRINO_PREFIX"
DEFAULT_PREFIX = Path(__file__).parents[2] / "build" / "trino"
START_SECONDS = 600
HEAP_GB = {"coordinator": 2, "worker": 14}


def find_or_install() -> Path:
    """The conda prefix that holds Trino and its Java."""
    prefix = Path(os.environ.get(VARIABLE) or DEFAULT_PREFIX)
    if (prefix / "opt" / "trino-server").is_dir():
        return prefix
    if os.environ.get(VARIABLE):
        raise SystemExit(f"{VARIABLE} is {prefix}, which has no opt/trino-server. Unset it to install Trino.")
    if not shutil.which("micromamba"):
        raise SystemExit(
            f"Trino is not installed. Put micromamba on PATH, or set {VARIABLE} to a conda environment "
            f"that has conda-forge's {PACKAGE}."
        )
    print(f"Installing {PACKAGE} into {prefix} (1.4 GB)", flush=True)
    command = [
        "micromamba",
        "create",
        "-qy",
        "-p",
        prefix,
        "--override-channels",
        "-c",
        "conda-forge",
        PACKAGE,
    ]
    subprocess.run(command, check=True)
    return prefix


@contextmanager
def running(folder: Path) -> Iterator[str]:
    """Yields the URL of the catalog. Everything that the cluster writes goes into `folder`."""
    prefix = find_or_install()
    # Only one of the plugins is needed, and each adds to the time to start.
    (folder / "plugin").mkdir()
    (folder / "plugin" / "hive").symlink_to(prefix / "opt" / "trino-server" / "plugin" / "hive")
    (folder / "metastore").mkdir()
    ports = _free_ports()
    url = f"trino://quantab@127.0.0.1:{ports['coordinator']}/hive"
    with ExitStack() as stack:
        nodes = {role: stack.enter_context(_node(prefix, folder, role, ports)) for role in ports}
        _await_worker(url, folder, nodes)
        yield url


def _free_ports() -> dict[str, int]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return {"coordinator": first.getsockname()[1], "worker": second.getsockname()[1]}


def _configure(folder: Path, role: str, ports: dict[str, int]) -> Path:
    home = folder / role
    (home / "etc" / "catalog").mkdir(parents=True)
    server = {
        "node.environment": "test",
        "node.id": role,
        "node.bind-ip": "127.0.0.1",
        "node.internal-address": "127.0.0.1",
        "coordinator": str(role == "coordinator").lower(),
        "node-scheduler.include-coordinator": "false",
        "http-server.http.port": ports[role],
        "http-server.log.enabled": "false",
        "discovery.uri": f"http://127.0.0.1:{ports['coordinator']}",
        "query.max-memory-per-node": f"{HEAP_GB[role] * 0.65:.1f}GB",
        "plugin.dir": folder / "plugin",
    }
    hive = {
        "connector.name": "hive",
        "hive.metastore": "file",
        "hive.metastore.catalog.dir": (folder / "metastore").as_uri(),
        "hive.timestamp-precision": "MICROSECONDS",
        "hive.parquet.time-zone": "UTC",
    }
    for name, settings in {"config": server, "catalog/hive": hive}.items():
        lines = [f"{key}={value}\n" for key, value in settings.items()]
        (home / "etc" / f"{name}.properties").write_text("".join(lines))
    return home


@contextmanager
def _node(prefix: Path, folder: Path, role: str, ports: dict[str, int]) -> Iterator[subprocess.Popen]:
    home = _configure(folder, role, ports)
    command = [
        prefix / "bin" / "java",
        f"-Xmx{HEAP_GB[role]}G",
        # Pauses do not matter here, and a concurrent collector would take cores from the query.
        "-XX:+UseParallelGC",
        "-XX:NewRatio=5",
        "-XX:+ExitOnOutOfMemoryError",
        "-Djdk.attach.allowAttachSelf=true",
        "-Djava.net.preferIPv4Stack=true",
        "-Dfile.encoding=UTF-8",
        "-Dconfig=etc/config.properties",
        # The coordinator only plans, so the optimising compiler would cost it more than it saves.
        *(["-XX:TieredStopAtLevel=1"] if role == "coordinator" else []),
        *["-cp", prefix / "opt" / "trino-server" / "lib" / "*", "io.trino.server.TrinoServer"],
    ]
    with (home / "server.log").open("w") as log:
        process = subprocess.Popen(command, cwd=home, stdout=log, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _await_worker(url: str, folder: Path, nodes: dict[str, subprocess.Popen]) -> None:
    deadline = time.monotonic() + START_SECONDS
    logs = {role: folder / role / "server.log" for role in nodes}
    while time.monotonic() < deadline:
        for role, process in nodes.items():
            if process.poll() is not None:
                raise SystemExit(f"The Trino {role} stopped:\n{logs[role].read_text()[-3000:]}")
        started = all("SERVER STARTED" in log.read_text() for log in logs.values())
        if started and len(_execute(url, "SELECT 1 FROM system.runtime.nodes WHERE state = 'active'")) == 2:
            return
        time.sleep(0.5)
    raise SystemExit(f"Trino did not start in {START_SECONDS} s:\n{logs['coordinator'].read_text()[-3000:]}")


def _execute(url: str, statement: str) -> list:
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        return connection.exec_driver_sql(statement).all()
