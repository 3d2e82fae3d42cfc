"""A/A checks on stored data: split real users at random, and count how often a method sees a difference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

import sqlalchemy as sa

from quantab_platform.analysis.context import open_evidence
from quantab_platform.analysis.model import Analysis
from quantab_platform.catalog.hindsight import metrics_of
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.shown import Shown
from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.text import shell_word
from quantab_platform.errors import InputError, NotFoundError
from quantab_platform.evidence.stored.population import read_population
from quantab_platform.stats import registry
from quantab_platform.stats.aa import check as aa
from quantab_platform.stats.aa.result import AACheck
from quantab_platform.stats.methods.resampling import choose_seed
from quantab_platform.stats.options import Options
from quantab_platform.store import aa_checks, definitions
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.events import streams

SPLITS = 1000
_USUAL_STATISTICS = (Statistic.parse("p50"), Statistic.parse("p90"))

Progress = Callable[[int, int], None]
_Checker = Callable[..., AACheck]


@dataclass(frozen=True, kw_only=True)
class AAReport(Shown):
    """The A/A checks of one arm or, where `experiment` and `variant` are None, of all users.

    `binding` are the checks that decide whether the experiment is trusted: those of its own measures and
    methods, at no fewer than the usual number of splits. Trying anything else can neither fail nor clear it.
    """

    experiment: str | None
    variant: str | None
    checks: tuple[AACheck, ...]
    binding: tuple[AACheck, ...] = ()

    @property
    def failed(self) -> bool:
        return any(check.status == "fail" for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        checks = [check.to_dict() | {"recorded": check in self.binding} for check in self.checks]
        return {"experiment": self.experiment, "variant": self.variant, "checks": checks}


def run_aa(
    store: Store,
    key: str | None = None,
    measures: Sequence[str] = (),
    method: str | None = None,
    splits: int = SPLITS,
    seed: int | None = None,
    progress: Progress | None = None,
) -> AAReport:
    """Check an experiment's control arm and record the verdict; or, without `key`, check all users."""
    report = measure_aa(store, key, measures, method, splits, seed, progress)
    if report.binding:
        with store.write() as commit:
            record_aa(commit, report)
    return report


def measure_aa(
    store: Store,
    key: str | None = None,
    measures: Sequence[str] = (),
    method: str | None = None,
    splits: int = SPLITS,
    seed: int | None = None,
    progress: Progress | None = None,
) -> AAReport:
    """Do as `run_aa` does, and write nothing."""
    options = Options(seed=choose_seed(Options(seed=seed)))
    asked = list(dict.fromkeys(map(Measure.parse, [measures] if isinstance(measures, str) else measures)))
    found: dict[Measure, AACheck] = {}
    with store.read() as connection:
        experiment = None if key is None else definitions.experiment(connection, key)
        asked = asked or _usual_measures(connection, experiment)
        methods = registry.assign(method, [measure.statistic for measure in asked])
        if experiment:
            options = replace(
                options, alpha=experiment.alpha, variance_reduction=experiment.variance_reduction
            )
        names = dict.fromkeys(each.metric for each in asked)
        if experiment:
            metrics = list(metrics_of(connection, experiment, names, store.now()).values())
        else:
            metrics = [definitions.metric(connection, name) for name in names]
        for metric, check in _checkers(connection, experiment, metrics, store.now()):
            settings = options.of(metric)
            for measure in (each for each in asked if each.metric == metric.name):
                name = methods[measure.statistic]
                found[measure] = check(
                    measure.statistic, settings, method=name, splits=splits, metric=metric.name
                )
                if progress:
                    progress(len(found), len(asked))
    checks = tuple(found[measure] for measure in asked)
    if experiment is None:
        return AAReport(experiment=None, variant=None, checks=checks)
    own = [measure for measure in asked if splits >= SPLITS and _is_own(experiment, measure, found[measure])]
    return AAReport(
        experiment=key, variant=experiment.control, checks=checks, binding=tuple(found[each] for each in own)
    )


def record_aa(commit: Commit, report: AAReport) -> None:
    for check in report.binding:
        aa_checks.record(
            commit, str(report.experiment), f"{check.metric}:{check.statistic}", check.status, check.to_dict()
        )


def is_outgrown(check: AACheck, analysis: Analysis) -> bool:
    """Whether a check lacked data, and control now has over twice the users that it saw."""
    name = str(check.metric)
    if check.status != "insufficient-data" or name not in analysis.health.metrics:
        return False
    found = analysis.health.metrics[name]
    control = next(
        iter((found.exposed_users if analysis.metrics[name].per_user else found.measured_users).values())
    )
    return bool(control * check.method.parameters.get("user_sample", 1) > 2 * check.users)


def _is_own(experiment: Experiment, measure: Measure, check: AACheck) -> bool:
    return measure in experiment.all_measures and check.method.name == registry.choose(measure.statistic).name


def _usual_measures(connection: sa.Connection, experiment: Experiment | None) -> list[Measure]:
    if experiment is None:
        names = [stream.name for stream in streams.listing(connection, "events") if stream.rows]
        if not names:
            raise NotFoundError(
                "The store has no events to split. Load some with `quantab ingest events FILE`."
            )
        return [Measure(name, statistic) for name in names for statistic in _USUAL_STATISTICS]
    if not experiment.all_measures:
        raise InputError(
            f"{experiment.key!r} has no metric. Name one, as in "
            f"`quantab aa {shell_word(experiment.key)} --metric page_load:p90`."
        )
    return list(experiment.all_measures)


def _checkers(
    connection: sa.Connection, experiment: Experiment | None, metrics: Sequence[Metric], now: datetime
) -> Iterator[tuple[Metric, _Checker]]:
    """Each metric with a function that checks a statistic on its events. They are read one at a time."""
    if experiment is None:
        for metric in metrics:
            everyone = read_population(connection, metric)
            if everyone.refusal:
                raise InputError(f"{metric.name} cannot be checked without an experiment. {everyone.refusal}")
            yield metric, partial(aa.check, everyone.past.whole)
        return
    with open_evidence(connection, experiment, experiment.window(), now) as evidence:
        for metric in metrics:
            sample, share = evidence.events(metric).sample(experiment.control)
            yield metric, partial(_check_share, partial(aa.check, sample), share)


def _check_share(check: _Checker, share: float, *arguments: Any, **options: Any) -> AACheck:
    """Check a sample of whole users, and record its share with the method."""
    found = check(*arguments, **options)
    if share == 1:
        return found
    share *= found.method.parameters.get("user_sample", 1)
    return replace(
        found, method=replace(found.method, parameters={**found.method.parameters, "user_sample": share})
    )
