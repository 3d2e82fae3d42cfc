"""Stored analyses: saving, finding, and checking that they can be computed again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import isclose
from typing import Any

from quantab_platform.analysis import run
from quantab_platform.analysis.model import Analysis, AnalysisKind
from quantab_platform.domain.codec import encode
from quantab_platform.domain.text import counted
from quantab_platform.domain.times import to_us
from quantab_platform.errors import NotFoundError
from quantab_platform.guardrails import look
from quantab_platform.store import analyses, definitions
from quantab_platform.store.database import Store
from quantab_platform.store.events import users
from quantab_platform.version import __version__

# Rows come back in another order than blocks, so sums may differ in their last digits.
_ROUNDING = 1e-7
# What is not versioned by commit, such as the state of an import, cannot be expected to come out the same.
# Nor can sentences, which a later release may word otherwise.
_UNVERSIONED = frozenset({"notes", "reason", "why", "state"})
# These describe a method, whose next version may come to the same numbers.
_OF_METHOD = ("method.version", "method.parameters")
_HEALTH_COMPARED = ("exposed_users", "multiple_exposures", "unknown_variants", "srm")


@dataclass(frozen=True)
class Discrepancy:
    field: str
    stored: Any
    recomputed: Any


@dataclass(frozen=True, kw_only=True)
class Verification:
    """An analysis computed again. `causes` names what can account for any `differences`."""

    analysis: Analysis
    differences: tuple[Discrepancy, ...]
    causes: tuple[str, ...]

    @property
    def confirmed(self) -> bool:
        return not self.differences

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.analysis.id,
            "commit": self.analysis.commit,
            "confirmed": self.confirmed,
            "methods": sorted({result.method.name for result in self.analysis.results}),
            "differences": encode(self.differences),
            "causes": list(self.causes),
        }


class Results:
    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, analysis_id: int) -> Analysis:
        return Analysis.from_dict(self._body(analysis_id))

    def _body(self, analysis_id: int) -> dict[str, Any]:
        with self._store.read() as connection:
            return analyses.get(connection, analysis_id)

    def list(
        self, key: str | None = None, *, kind: AnalysisKind | None = None, limit: int | None = 20
    ) -> list[Analysis]:
        """Newest first."""
        with self._store.read() as connection:
            if key is not None:
                definitions.experiment(connection, key)
            return [Analysis.from_dict(body) for body in analyses.listing(connection, key, kind, limit)]

    def latest(self, key: str) -> Analysis:
        """The newest analysis of the experiment as it was declared."""
        for analysis in self.list(key, kind="analysis", limit=1):
            return analysis
        raise NotFoundError(f"{key!r} has not been analysed yet. Run `quantab analyze {key}`.")

    def verify(self, analysis_id: int) -> Verification:
        """Compute an analysis again from the rows and definitions as they then stood."""
        body = self._body(analysis_id)
        stored = Analysis.from_dict(body)
        if stored.kind == "guardrails":
            again = look.evaluate(self._store, stored.experiment, earlier=stored)
        else:
            again = run.compute(self._store, stored.experiment, stored.request, earlier=stored)
        differences = tuple(_differences("", _numbers(body), _numbers(again.to_dict())))
        return Verification(
            analysis=stored,
            differences=differences,
            causes=self._causes(stored, again) if differences else (),
        )

    def _causes(self, stored: Analysis, again: Analysis) -> tuple[str, ...]:
        old, new = (
            {each.method.name: each.method.version for each in one.results} for one in (stored, again)
        )
        causes = [
            f"The method {name} has changed from version {version} to version {new[name]}."
            for name, version in old.items()
            if new.get(name, version) != version
        ]
        with self._store.read() as connection:
            if erased := users.erased_since(connection, to_us(stored.created)):
                causes.append(f"The store has erased {counted(erased, 'id')} since, and the history too.")
            if any(settings.retention for settings in definitions.settings_history(connection)):
                causes.append("Retention has been on, and may have deleted its rows.")
        if stored.version != __version__:
            causes.append(f"It was made by quantab {stored.version}, and this is {__version__}.")
        return tuple(causes) or ("Rows or results were changed outside quantab. Run `quantab db check`.",)


def _numbers(body: Mapping[str, Any]) -> dict[str, Any]:
    health = {name: body["health"][name] for name in _HEALTH_COMPARED}
    # Its keys are data, so there a new one is a difference.
    health["unknown_variants"] = sorted(health["unknown_variants"].items())
    return {name: body[name] for name in ("results", "segments", "curves")} | {"health": health}


def _differences(path: str, stored: Any, again: Any) -> Iterator[Discrepancy]:
    if isinstance(stored, Mapping) and isinstance(again, Mapping):
        # What only `again` has is a field that a later release added.
        for name, value in stored.items():
            field = f"{path}.{name}".lstrip(".")
            if name not in _UNVERSIONED and not field.endswith(_OF_METHOD):
                yield from _differences(field, value, again.get(name))
    elif isinstance(stored, list) and isinstance(again, list) and len(stored) == len(again):
        for position, pair in enumerate(zip(stored, again, strict=True)):
            yield from _differences(f"{path}[{position}]", *pair)
    elif stored != again and not (
        isinstance(stored, float) and isinstance(again, float) and isclose(stored, again, rel_tol=_ROUNDING)
    ):
        yield Discrepancy(path, stored, again)
