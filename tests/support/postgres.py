"""A throwaway PostgreSQL server on loopback, from the machine's own binaries."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.support.services import require
from tests.support.waiting import wait_until

PASSWORD = "s3cret-pg-password"


def binaries():
    """The folder with initdb and pg_ctl, or None."""
    on_path = shutil.which("initdb")
    found = [Path(on_path)] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return found[-1].resolve().parent if found else None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Postgres:
    """Runs inside a `with` block. Unless `durable`, it skips fsync, which only a power cut would show."""

    def __init__(self, *, durable=False, settings=()):
        self._settings = [
            *settings,
            *([] if durable else ["fsync=off", "full_page_writes=off", "autovacuum=off", "jit=off"]),
        ]
        self._numbers = itertools.count(1)
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None

    def __enter__(self):
        self.port = free_port()
        self._folder = Path(tempfile.mkdtemp(prefix="quantab-postgres-"))
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run(
            "initdb",
            "-U",
            "quantab",
            "-A",
            "password",
            "--pwfile=password",
            "-E",
            "UTF8",
            "--locale=C",
            "--no-sync",
        )
        self.start()
        return self

    def __exit__(self, *_):
        self._run("pg_ctl", "stop", "-m", "immediate", check=False)
        shutil.rmtree(self._folder)

    def start(self):
        settings = [
            f"port={self.port}",
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            *self._settings,
        ]
        self._run(
            "pg_ctl", "start", "-w", "-l", "log", "-o", " ".join(f"-c {setting}" for setting in settings)
        )

    def stop(self, mode="fast"):
        """`immediate` is a crash: the next start replays the log."""
        self._run("pg_ctl", "stop", "-w", "-m", mode)

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def url(self, database="postgres"):
        return f"postgresql://quantab:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def create_database(self, encoding="UTF8", template="template0"):
        """The URL of a new database, which by default is empty."""
        name = f"test_{next(self._numbers)}"
        self._execute(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE {template}")
        return self.url(name)

    def drop_database(self, url):
        self._execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    @contextmanager
    def pooled(self, url):
        """The URL of a database through PgBouncer, whose transactions take turns on few connections."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        require(program, "PgBouncer")
        port = free_port()
        (self._folder / "users.txt").write_text(f'"quantab" "{PASSWORD}"')
        (self._folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = plain\nauth_file = users.txt\npool_mode = transaction\nserver_round_robin = 1\n"
        )
        with subprocess.Popen([program, "-q", "pgbouncer.ini"], cwd=self._folder, user=self._user) as pooler:
            try:
                wait_until(lambda: listens(port))
                yield url.replace(f":{self.port}/", f":{port}/")
            finally:
                pooler.kill()

    def _execute(self, statement):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    def _run(self, program, *arguments, check=True):
        command = [binaries() / program, "-D", "data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=check, stdout=subprocess.DEVNULL)
