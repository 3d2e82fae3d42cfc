"""Write the store and the outputs in this folder, with the code of release 0.1.0.

    git worktree add ../quantab-0.1.0 1f59f71
    PYTHONPATH=../quantab-0.1.0:tests/releases python tests/releases/0.1.0/write.py

It needs PostgreSQL's binaries, for the warehouse. Salts, secrets and seeds differ on each run, so run it
only to pin more. A test that fails against these files is never a reason to write them again.
"""

import csv
import json
import os
import random
import shutil
import subprocess
from contextlib import chdir, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pinned
import sqlalchemy as sa

import quantab_platform
from quantab_platform import Platform
from quantab_platform.server import create_app
from tests.support.collector import call, running
from tests.support.data import Clock
from tests.support.postgres import Postgres
from tests.support.receiver import Receiver

COMMIT = "1f59f71"
HERE = Path(__file__).resolve().parent
URL = "sqlite:///quantab.db"
START = datetime(2026, 3, 2, tzinfo=UTC)
USERS = 240
EXPERIMENTS = ["lazy-images", "heavy-hero", "new-cdn", "same-twice", "edge-cache"]

clock = Clock(START - timedelta(hours=1))
rng = random.Random(1)
speeds = [rng.gauss(0, 0.4) for _ in range(USERS)]


def at(hours):
    return (START + timedelta(hours=hours)).isoformat()


def move_to(hours):
    clock.now = START + timedelta(hours=hours)


def do(command):
    clock.advance(timedelta(seconds=1))
    return pinned.run(URL, clock.now, command)["output"]


def write_csv(path, header, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header.split(), *rows])


def load_time(user):
    return round(1400 * rng.lognormvariate(speeds[user], 0.3))


def page_loads(name, first_hour, last_hour, most):
    rows = [
        (f"u{user}", "page_load", load_time(user), at(rng.randrange(first_hour, last_hour)), device, "free")
        for user in range(USERS)
        for device in [("mobile", "desktop")[user // 2 % 2]] * rng.randint(1, most)
    ]
    write_csv(name, "user_id metric value timestamp device plan", rows)
    do(f"ingest events {name}")


def expose(key, variants, users, hour):
    rows = [(f"u{user}", key, variants[user % len(variants)], at(hour)) for user in users]
    write_csv(f"{key}-{hour}.csv", "user_id experiment variant timestamp", rows)
    do(f"ingest exposures {key}-{hour}.csv")


def define():
    do(f"apply {HERE / 'definitions.toml'}")
    Path("removal.toml").write_text("[destinations.old-pager]\nremove = true\n")
    do("apply removal.toml")
    do("metric set frame_rate --cap 120")
    do("guardrail add lazy-images frame_rate:p10 --tolerance 3units")
    do("guardrail remove lazy-images frame_rate:p10")
    secrets = {
        "backend": do("key create backend")["key"],
        "site": do("key create site --origin https://shop.example.com --metric lcp --rate 2000")["key"],
        "reader": do("key create reader --scope read")["key"],
        "leaked": do("key create leaked")["key"],
    }
    do("key revoke leaked")
    return secrets


def first_day():
    page_loads("before.csv", -72, -2, 3)
    move_to(1)
    do("experiment ramp lazy-images 100%")
    expose("lazy-images", ["control", "treatment"], range(USERS), 1)
    expose("lazy-images", ["treatment", "holdout"], [0], 0)
    expose("new-cdn", ["control", "east", "control", "west"], range(24), 1)
    expose("same-twice", ["a", "b"], range(60), 1)
    move_to(10)
    do("experiment stop new-cdn --reason 'A certificate expired'")
    move_to(12)
    do("experiment resume new-cdn")
    move_to(24)
    page_loads("monday.csv", 2, 24, 2)
    do("experiment phase new-cdn --variant control=1 --variant east=1 --variant west=1")
    do("monitor --once")


def awkward_files(platform):
    """Rejects, a replaced row, equal rows, claims, an erasure, and an undone and an interrupted import."""
    header = "user_id anonymous_id metric value timestamp event_id page"
    rows = [
        ("u1", "", "page_load", 900, at(30), "first-try", "/søk?q=1"),
        ("u2", "", "page_load", 7_200_000, at(30), "", "/"),
        ("u3", "", "page_load", 1000.5, at(30), "", "/"),
        ("u3", "", "page_load", 1000.5, at(30), "", "/"),
        ("u4", "", "page_load", "slow", at(30), "", "/"),
        ("", "", "page_load", 800, at(30), "", "/"),
        ("zoë", "zoë's phone", "frame_rate", 59.94, at(30), "", "/"),
        ("gone", "gone-phone", "page_load", 700, at(30), "", "/"),
    ]
    write_csv("awkward.csv", header, rows)
    shutil.copy("awkward.csv", HERE)
    do("ingest events awkward.csv")
    do("user erase gone --yes")
    write_csv("overlap.csv", header, [rows[1], ("u1", "", "page_load", 950, at(31), "first-try", "/")])
    do("ingest events overlap.csv")
    write_csv("seconds.csv", header, [(f"u{n}", "", "page_load", 1.4, at(32), "", "/") for n in range(5, 8)])
    do(f"ingest undo {do('ingest events seconds.csv')['files'][0]['import']}")

    def interrupt(done, _total):
        if done:
            raise KeyboardInterrupt

    write_csv("interrupted.csv", header, [("u8", "", "ttfb", 80 + n, at(33), "", "/") for n in range(3)])
    shutil.copy("interrupted.csv", HERE)
    with suppress(KeyboardInterrupt):
        platform.ingest.events("interrupted.csv", progress=interrupt)


def requests(platform, secrets):
    """Visitors with anonymous ids, some of whom log in. One visitor's id has the text of a user's."""
    visitors = ["u9", *(f"v{n}" for n in range(1, 100))]
    exposures, events = [], []
    for n, visitor in enumerate(visitors):
        ids = {"anonymous_id": visitor, **({"user_id": f"u{n}"} if n % 20 == 10 else {})}
        variant, factor = (("control", 1), ("video", 3))[n % 2]
        exposures.append({**ids, "experiment": "heavy-hero", "variant": variant, "timestamp": at(45)})
        value = factor * load_time(n) // 8 * 8
        events.append({**ids, "metric": "lcp", "value": value, "timestamp": at(46), "page": f"/p/{n % 3}"})
    backend = {
        "sent_at": (clock.now + timedelta(minutes=10)).isoformat(),
        "events": [
            {"user_id": "u11", "metric": "search_time", "value": 182, "timestamp": at(47), "event_id": "r-1"},
            {"user_id": "u11", "metric": "search_time", "value": "fast"},
        ],
    }
    claim = {"user_id": "u3", "metric": "page_load", "value": 1000.5, "timestamp": at(30), "page": "/"}
    bodies = [
        ("site", {"exposures": exposures, "events": events}),
        ("backend", backend),
        ("backend", {"events": [claim]}),
    ]
    with running(create_app(platform)) as url:
        for key, body in bodies:
            reply = call(
                url, "/v1/events", body, key=secrets[key], headers={"Origin": "https://shop.example.com"}
            )
            assert reply.status == 200, reply.content


def fill_warehouse(url):
    engine = sa.create_engine(url)
    with engine.begin() as connection:
        execute = connection.exec_driver_sql
        execute("CREATE TABLE assignments (visitor int, flag text, variant text, timestamp timestamptz)")
        execute(
            "CREATE TABLE measurements (visitor int, metric text, value real, sent_at timestamp, kind text)"
        )
        for user in range(USERS):
            variant = ("control", "cached")[user % 2]
            execute(f"INSERT INTO assignments VALUES ({user}, 'edge-cache', '{variant}', '{at(1)}')")
            value = load_time(user)
            execute(f"INSERT INTO measurements VALUES ({user}, 'page_load', {value}, '{at(23)}', 'tv')")
    engine.dispose()


def second_day(platform, secrets):
    move_to(48)
    expose("new-cdn", ["control", "east", "west"], range(24, 48), 25)
    page_loads("tuesday.csv", 26, 46, 1)
    awkward_files(platform)
    requests(platform, secrets)
    do("metric set page_load --cap 5000 --correct 'The timeout is five seconds'")
    do("guardrail set lazy-images page_load:p75 --tolerance 120ms")
    do("analyze lazy-images --metric page_load:p50 --by device --curve")
    do("analyze lazy-images --metric page_load:p75 --method bootstrap --resamples 200 --seed 7")
    do("analyze lazy-images --metric page_load:over1500 --where device=desktop")
    do("analyze new-cdn --phase 1")
    del os.environ["PINNED_LAKE_URL"]
    for _ in range(3):
        do("monitor --once")
        clock.advance(timedelta(minutes=5))
    (breach,) = (alert for alert in platform.alerts.list() if alert.kind == "guardrail-breached")
    do(f"alerts ack {breach.id} --note 'Rolled back'")


def reading_commands(platform):
    """Commands that only show what is stored."""
    return [
        *["db status", "db check", "status", "metric list", "experiment list", "guardrail list", "key list"],
        *["ingest list", "rejects", "alerts list", "jobs --limit 1000", "results list --limit 1000"],
        *(f"metric history {name}" for name in ("page_load", "lcp", "frame_rate", "mobile_load")),
        *(f"experiment history {key}" for key in EXPERIMENTS),
        *(f"alerts show {alert.id}" for alert in platform.alerts.list()),
        *(f"user export {user}" for user in ("u1", "u3", "u4", "u5", "u9", "u11", "v10", "zoë", "gone")),
    ]


COMPUTING_COMMANDS = [
    "analyze lazy-images",
    "analyze lazy-images --metric page_load:p50 --by device --curve",
    "analyze lazy-images --metric page_load:p75 --method bootstrap --resamples 200 --seed 3",
    "analyze heavy-hero",
    "analyze new-cdn",
    "analyze same-twice",
    "check lazy-images",
    "check heavy-hero",
    "aa lazy-images --metric page_load:p50 --splits 100 --seed 5",
    "aa --metric page_load:p75 --metric page_load:mean --splits 100 --seed 5",
    "plan page_load:p50 --effect 10%",
    "plan page_load:p75 --days 14",
    "proportions 180/600 215/610",
]


def comparisons():
    rows = [
        (user, "ab"[user % 2], period, 1400 * rng.lognormvariate(speed + shift, 0.3))
        for user in range(400)
        for speed in [rng.gauss(0, 0.5)]
        for period, shift, most in (("before", 0, 2), ("during", 0.1 * (user % 2), 4))
        for _ in range(rng.randint(1, most))
    ]
    write_csv(HERE / "samples.csv", "user_id variant period value", rows)
    seeded = {"seed": 11, "resamples": 300}
    methods = ["cluster-score", "cluster-delta", "bootstrap", "resampling-free", "naive", "order-statistic"]
    cases = [
        *(
            {"statistic": statistic, "options": {"method": method, **seeded}, "grid": grid}
            for method in methods
            for statistic, grid in (("p50", None), ("p75", 100))
        ),
        {"statistic": "mean", "options": {"cap": 4000}},
        {"statistic": "over2500", "options": {}},
        {"statistic": "p75", "options": {}, "history": True},
        {"statistic": "p50", "options": {}, "history": True, "grid": 8},
        {"statistic": "p50", "options": {"horizon": "anytime", "alternative": "greater", "alpha": 0.1}},
        {"statistic": "p99.9", "options": {}},
    ]
    return [{"case": case, "result": pinned.compared(HERE / "samples.csv", **case)} for case in cases]


def main():
    checkout = Path(quantab_platform.__file__).parent
    head = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
    if not head.startswith(COMMIT):
        raise SystemExit(f"Put a checkout of commit {COMMIT} first on PYTHONPATH.")
    receiver = Receiver().start()
    # The web team's URL stays unset, so its messages are still to be delivered.
    os.environ.update(PINNED_FLAGS_URL=receiver.url, PINNED_FLAGS_SECRET="pinned")
    with (
        TemporaryDirectory() as folder,
        chdir(folder),
        Postgres() as postgres,
        Platform(URL, clock=clock) as platform,
        mock.patch("socket.gethostname", return_value="monitor"),
        # So that this small store has blocks by day, as a large one does.
        mock.patch("quantab_platform.store.blocks.SPILL_ROWS", 600),
    ):
        os.environ["PINNED_LAKE_URL"] = postgres.create_database()
        fill_warehouse(os.environ["PINNED_LAKE_URL"])
        secrets = define()
        first_day()
        second_day(platform, secrets)
        pinned.dump(platform.store.engine, HERE / "store")
        with running(create_app(platform)) as url:
            config = call(url, "/v1/config", key=secrets["backend"]).json()
        facts = {"now": clock.now.isoformat(), "keys": secrets, "config": config}
        (HERE / "facts.json").write_text(json.dumps(facts, indent=2) + "\n")
        for name, commands in (("stored", reading_commands(platform)), ("computed", COMPUTING_COMMANDS)):
            pinned.write_lines(
                HERE / f"{name}.jsonl", [pinned.run(URL, clock.now, each) for each in commands]
            )
    receiver.close()
    pinned.write_lines(HERE / "compared.jsonl", comparisons())


if __name__ == "__main__":
    main()
