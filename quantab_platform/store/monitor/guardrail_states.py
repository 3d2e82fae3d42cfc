"""Every change in the state or the threshold of a guardrail, for each variant."""

from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Select, func, insert, select

from quantab_platform.domain.times import from_us, iso, to_us
from quantab_platform.store.tables import guardrail_states

REMOVED = "removed"


@dataclass(frozen=True, kw_only=True)
class GuardrailState:
    """`at` is when the state began, and `analysis_id` is the look that showed it."""

    measure: str
    variant: str
    phase: int
    tolerance: str
    on_breach: str
    state: str
    at: datetime
    analysis_id: int | None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"at": iso(self.at)}


def history(connection: Connection, key: str) -> list[GuardrailState]:
    """Oldest first."""
    return _read(connection, select(guardrail_states).where(guardrail_states.c.experiment == key))


def current(connection: Connection, key: str) -> list[GuardrailState]:
    """The newest state of each measure and variant."""
    columns = guardrail_states.c
    newest = (
        select(func.max(columns.id))
        .where(columns.experiment == key)
        .group_by(columns.measure, columns.variant)
    )
    return _read(connection, select(guardrail_states).where(columns.id.in_(newest), columns.state != REMOVED))


def append(connection: Connection, key: str, state: GuardrailState) -> None:
    values = {**asdict(state), "experiment": key, "at_us": to_us(state.at)}
    del values["at"]
    connection.execute(insert(guardrail_states), values)


def _read(connection: Connection, query: Select[Any]) -> list[GuardrailState]:
    return [
        GuardrailState(
            measure=row.measure,
            variant=row.variant,
            phase=row.phase,
            tolerance=row.tolerance,
            on_breach=row.on_breach,
            state=row.state,
            at=from_us(row.at_us),
            analysis_id=row.analysis_id,
        )
        for row in connection.execute(query.order_by(guardrail_states.c.id))
    ]
