"""An experiment's guardrails. Each change is a new version of the experiment, so none is forgotten."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from quantab_platform.catalog.experiments import editing, save
from quantab_platform.catalog.options import GuardrailOptions, check_known, read_fields
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.guardrail import Guardrail, Tolerance
from quantab_platform.domain.metric import Measure
from quantab_platform.domain.text import shell_word
from quantab_platform.errors import ConflictError, NotFoundError
from quantab_platform.store import definitions
from quantab_platform.store.database import Store


class Guardrails:
    def __init__(self, store: Store) -> None:
        self._store = store

    def add(
        self,
        key: str,
        measure: str | Measure,
        tolerance: str | Tolerance,
        **options: Unpack[GuardrailOptions],
    ) -> Guardrail:
        """Guard a measure such as `page_load:p90` against more harm than `tolerance`, such as `5%`."""
        guardrail = Guardrail(measure=Measure.parse(measure), **_read(tolerance, options))
        with editing(self._store, key) as (commit, experiment):
            if any(each.measure == guardrail.measure for each in experiment.guardrails):
                raise ConflictError(
                    f"{key!r} already has a guardrail on {guardrail.measure}. Change it with "
                    f"`quantab guardrail set {shell_word(key)} {shell_word(guardrail.measure)}`."
                )
            save(commit, replace(experiment, guardrails=(*experiment.guardrails, guardrail)), "guardrail add")
        return guardrail

    def set(
        self,
        key: str,
        measure: str | Measure,
        tolerance: str | Tolerance | None = None,
        **options: Unpack[GuardrailOptions],
    ) -> Guardrail:
        with editing(self._store, key) as (commit, experiment):
            old = _find(experiment, measure)
            new = replace(old, **_read(old.tolerance if tolerance is None else tolerance, options))
            guardrails = tuple(new if each is old else each for each in experiment.guardrails)
            save(commit, replace(experiment, guardrails=guardrails), "guardrail set")
        return new

    def remove(self, key: str, measure: str | Measure) -> Guardrail:
        with editing(self._store, key) as (commit, experiment):
            old = _find(experiment, measure)
            guardrails = tuple(each for each in experiment.guardrails if each is not old)
            save(commit, replace(experiment, guardrails=guardrails), "guardrail remove")
        return old

    def list(self, key: str | None = None) -> Sequence[tuple[str, Guardrail]]:
        """Each guardrail after its experiment's key: of one experiment, or of all."""
        with self._store.read() as connection:
            if key is None:
                experiments = definitions.experiments(connection)
            else:
                experiments = [definitions.experiment(connection, key)]
        return [(each.key, guardrail) for each in experiments for guardrail in each.guardrails]


def _read(tolerance: str | Tolerance, options: Mapping[str, Any]) -> dict[str, Any]:
    check_known("option", options, GuardrailOptions.__annotations__)
    return read_fields({"tolerance": tolerance, **options})


def _find(experiment: Experiment, text: str | Measure) -> Guardrail:
    measure = Measure.parse(text)
    for guardrail in experiment.guardrails:
        if guardrail.measure == measure:
            return guardrail
    key = shell_word(experiment.key)
    raise NotFoundError(
        f"{experiment.key!r} has no guardrail on {measure}. See `quantab guardrail list {key}`, or add one "
        f"with `quantab guardrail add {key} {shell_word(measure)} --tolerance 5%`."
    )
