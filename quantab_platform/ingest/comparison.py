"""Every variant in a file against its control."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.text import shell_word, suggestion
from quantab_platform.errors import InputError
from quantab_platform.ingest.layout import listed
from quantab_platform.ingest.samples import Samples
from quantab_platform.stats import registry
from quantab_platform.stats.arrays import ArrayReducer
from quantab_platform.stats.compare import compare_reduced
from quantab_platform.stats.multiplicity import correct
from quantab_platform.stats.options import Options
from quantab_platform.stats.results import Note, Result

_EXPLORATORY = Note(
    "exploratory",
    "This threshold was not registered before the data was seen, so the result is exploratory.",
)


@dataclass(frozen=True)
class Comparison:
    """`references` has the default method's result for each of `results` that assumes independent events."""

    samples: Samples
    results: Sequence[Result]
    references: Sequence[Result]

    def to_dict(self) -> dict[str, Any]:
        return {
            "results": [result.to_dict() for result in (*self.results, *self.references)],
            "source": self.samples.source,
            "rejected": self.samples.rejected,
            "rejects": [{"line": reject.line, "reason": reject.reason} for reject in self.samples.rejects],
            "notes": list(self.samples.notes),
        }


def plan(statistics: Sequence[str], methods: Sequence[str]) -> list[tuple[Statistic, str]]:
    """Each statistic with each method, checked before any file is read."""
    parsed = map(Statistic.parse, statistics)
    names: Sequence[str | None] = methods or [None]
    return list(dict.fromkeys((each, registry.choose(each, name).name) for each in parsed for name in names))


def compare_samples(
    samples: Samples, control: str | None, planned: Sequence[tuple[Statistic, str]], options: Options
) -> Comparison:
    control = _control(samples, control)
    treatments = [name for name in samples.by_variant if name != control]
    thresholds = len({statistic for statistic, _ in planned if statistic.kind == "over"})
    independent = [statistic for statistic, method in planned if registry.get(method).independent]
    beside = [pair for pair in plan(list(map(str, independent)), ()) if pair not in planned]
    results, references = list[Result](), list[Result]()
    for treatment in treatments:
        arms = samples.by_variant[control], samples.by_variant[treatment]
        reducer = ArrayReducer.from_samples(*arms, cap=options.cap)
        for statistic, method in (*planned, *beside):
            is_proxy = statistic.kind == "over"
            # Several treatments or thresholds are several tries at one question, so they share its alpha.
            corrected = correct(options, variants=len(treatments), measures=thresholds if is_proxy else 1)
            result = compare_reduced(
                reducer, statistic, corrected, method, samples.metric, (control, treatment)
            )
            found = results if (statistic, method) in planned else references
            found.append(result.with_notes(_EXPLORATORY) if is_proxy else result)
    return Comparison(samples, results, references)


def _control(samples: Samples, chosen: str | None) -> str:
    names = list(samples.by_variant)
    if len(names) < 2:
        raise InputError(
            f"{samples.source} has only the variant {names[0]!r}, so there is nothing to compare. "
            "Check the file, or name another column with --variant NAME."
        )
    by_case = {name.casefold(): name for name in names}
    if len(by_case) < len(names):
        odd = next(name for name in names if by_case[name.casefold()] != name)
        raise InputError(
            f"{samples.source} has both {odd!r} and {by_case[odd.casefold()]!r} as variants. "
            "Spell them one way."
        )
    if control := by_case.get((chosen or "control").casefold()):
        return control
    raise InputError(
        f"{samples.source} has no variant named {chosen or 'control'!r}.{suggestion(chosen or '', names)} "
        f"It has: {listed(names)}. Name the control, as in --control {shell_word(names[0])}."
    )
