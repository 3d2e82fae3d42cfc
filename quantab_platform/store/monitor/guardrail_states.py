"""Every change in the state or the threshold of a guardrail, for each variant."""

from dataclasses import asdict, dataclass, fields
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Select, func, insert, select

from quantab_platform.domain.codec import Document
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.guardrail import Guardrail
from quantab_platform.domain.times import from_us, to_us
from quantab_platform.store.tables import guardrail_states

REMOVED = "removed"


@dataclass(frozen=True, kw_only=True)
class GuardrailState(Document):
    """A state that one guardrail entered `at` some time, as the look `analysis_id` showed."""

    measure: str
    variant: str
    phase: int
    tolerance: str
    on_breach: str
    state: str
    at: datetime
    analysis_id: int | None

    @property
    def subject(self) -> tuple[str, str]:
        return self.measure, self.variant

    def judges(self, phase: int, guardrail: Guardrail) -> bool:
        """Whether it answers today's question. A new phase or tolerance is judged afresh."""
        return (self.phase, self.tolerance) == (phase, str(guardrail.tolerance))

    def is_breach_of(self, phase: int, guardrail: Guardrail) -> bool:
        return self.state == "breached" and self.judges(phase, guardrail)

    def is_breach_in(self, experiment: Experiment) -> bool:
        """Whether it is a breach of one of the experiment's guardrails as they are now."""
        return any(
            self.measure == str(each.measure) and self.is_breach_of(experiment.phase_count, each)
            for each in experiment.guardrails
        )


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
    names = [field.name for field in fields(GuardrailState) if field.name != "at"]
    return [
        GuardrailState(at=from_us(row["at_us"]), **{name: row[name] for name in names})
        for row in connection.execute(query.order_by(guardrail_states.c.id)).mappings()
    ]
