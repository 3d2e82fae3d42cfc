"""The collector's baseline: a FastAPI handler that commits each request's events through SQLAlchemy.

Run it as `python baseline_collector.py DATABASE_URL PORT`. It is as durable as ours, on the same server.
"""

import sys
import threading
from contextlib import nullcontext
from datetime import datetime
from typing import Annotated

import sqlalchemy as sa
import uvicorn
from fastapi import FastAPI, Header, HTTPException
from fastapi.responses import JSONResponse
from pydantic import BaseModel

KEY = "baseline"

metadata = sa.MetaData()
events = sa.Table(
    "baseline_events",
    metadata,
    sa.Column("metric", sa.Text, primary_key=True),
    sa.Column("user_id", sa.Text, primary_key=True),
    sa.Column("event_id", sa.Text, primary_key=True),
    sa.Column("value", sa.Double, nullable=False),
    sa.Column("timestamp", sa.DateTime(timezone=True), nullable=False),
    sa.Column("page", sa.Text),
    sa.Column("device", sa.Text),
)
experiments = sa.Table(
    "baseline_experiments",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("definition", sa.JSON, nullable=False),
)


class Event(BaseModel):
    user_id: str
    metric: str
    value: float
    timestamp: datetime
    event_id: str | None = None
    page: str | None = None
    device: str | None = None


class Upload(BaseModel):
    events: list[Event]


def make_durable(connection, _record):
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")


def create_app(url):
    engine = sa.create_engine(url, pool_size=40)
    sqlite = engine.dialect.name == "sqlite"
    if sqlite:
        sa.event.listen(engine, "connect", make_durable)
    metadata.create_all(engine)
    # SQLite has one writer, and its own waiting is by sleeps that leave the disk idle.
    turn = threading.Lock() if sqlite else nullcontext()
    insert = events.insert()
    app = FastAPI()

    @app.post("/v1/events")
    def collect(upload: Upload, authorization: Annotated[str, Header()]):
        if authorization != f"Bearer {KEY}":
            raise HTTPException(401)
        rows = [
            {**event.model_dump(), "event_id": event.event_id or f"{event.timestamp}:{event.value}"}
            for event in upload.events
        ]
        with turn, engine.begin() as connection:
            connection.execute(insert, rows)
        return {"accepted": len(rows)}

    @app.get("/experiments")
    def list_experiments(authorization: Annotated[str, Header()]):
        """For the routes that store nothing. Like ours, it never answers from before a stop."""
        if authorization != f"Bearer {KEY}":
            raise HTTPException(401)
        with engine.connect() as connection:
            return JSONResponse(dict(connection.execute(experiments.select()).all()))

    return app


if __name__ == "__main__":
    uvicorn.run(create_app(sys.argv[1]), port=int(sys.argv[2]), log_level="warning", access_log=False)
