"""Ship, don't ship or wait: one recommendation from the results, the guardrails and the data's health.

It is pure, and reads no events. Each treatment gets a list of findings, of which the gravest decides.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, get_args

from quantab_platform.analysis.family import own_measures
from quantab_platform.analysis.health import is_stale
from quantab_platform.analysis.model import Analysis, Standing
from quantab_platform.analysis.problems import effect
from quantab_platform.analysis.recommendation import Action, Recommendation
from quantab_platform.analysis.run import has_curve
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.text import shell_word
from quantab_platform.domain.times import brief_time
from quantab_platform.stats.results import Result
from quantab_platform.words import curves, sentences
from quantab_platform.words import views as view_words
from quantab_platform.words.numbers import size

LABELS: dict[Action, str] = {
    "ship": "Ship",
    "wait": "Wait",
    "no-difference": "No clear difference",
    "do-not-ship": "Don't ship",
    "fix-data": "Fix the data",
}


class Weight(IntEnum):
    """What a finding does to the case for a treatment, gravest first."""

    BREACH = 0
    UNTRUSTED = 1
    """Nothing that the results say can be believed."""
    HARM = 2
    FAULT = 3
    """The data is too flawed to show safety."""
    PENDING = 4
    """Somebody must do something first, even if the experiment is over."""
    GAP = 5
    """Data is missing, and may yet come."""
    DOUBT = 6
    """More data may settle it."""
    CAVEAT = 7


class Finding(NamedTuple):
    """Something against shipping. Of two with the same weight, the one with more `harm` comes first."""

    weight: Weight
    text: str
    result: Result | None = None
    harm: float = 0


def recommend(
    experiment: Experiment,
    analysis: Analysis | None,
    look: Analysis | None,
    now: datetime,
    *,
    outdated: bool = False,
) -> Recommendation:
    """`analysis` is of the experiment as declared, and `look` at its guardrails, with the breaches that hold.

    Either may be missing or old, which rules out `ship`. `outdated` says that the experiment has changed
    since the look, as by a ramp.
    """
    if experiment.start and experiment.state(now) == "scheduled":
        sentence = f"It starts at {brief_time(experiment.start)}."
        waiting: dict[str, Action] = dict.fromkeys(experiment.variant_names[1:], "wait")
        return Recommendation(action="wait", label=LABELS["wait"], sentence=sentence, variants=waiting)
    analysis, look = (
        each if each and each.phase == experiment.phase_count else None for each in (analysis, look)
    )
    cases = [_Case(experiment, name, analysis, look, now, outdated) for name in experiment.variant_names[1:]]
    found = {case.variant: case.recommendation() for case in cases}
    served = [case for case in cases if case.variant == experiment.shipped]
    best = min(served or cases, key=lambda case: case.rank(found[case.variant].action))
    chosen = found[best.variant]
    others = [each.sentence for each in found.values() if each is not chosen and each.action == "do-not-ship"]
    is_singled_out = len(cases) == 1 or served or best.wins or chosen.action == "do-not-ship"
    return replace(
        chosen,
        variant=best.variant if is_singled_out and chosen.action != "fix-data" else None,
        reasons=tuple(dict.fromkeys([*chosen.reasons, *others])),
        variants={name: each.action for name, each in found.items()},
    )


@dataclass(frozen=True)
class _Case:
    """The case for one treatment."""

    experiment: Experiment
    variant: str
    analysis: Analysis | None
    look: Analysis | None
    now: datetime
    outdated: bool

    @property
    def key(self) -> str:
        return shell_word(self.experiment.key)

    @property
    def sources(self) -> list[Analysis]:
        """The look and the analysis, newest first."""
        return sorted(filter(None, (self.look, self.analysis)), key=lambda each: each.created, reverse=True)

    @property
    def is_trusted(self) -> bool:
        return all(source.trustworthy for source in self.sources)

    @property
    def declared(self) -> set[str]:
        return set(map(str, (*own_measures(self.experiment), *self.experiment.watch)))

    @property
    def results(self) -> list[Result]:
        return [
            each
            for each in (self.analysis.results if self.analysis and self.is_trusted else ())
            if each.treatment.variant == self.variant and sentences.measure_name(each) in self.declared
        ]

    @property
    def deciding(self) -> list[Result]:
        deciding = set(map(str, own_measures(self.experiment)))
        return [each for each in self.results if sentences.measure_name(each) in deciding]

    @property
    def wins(self) -> list[Result]:
        return [
            each
            for each in self.deciding
            if self._tone(each) == "better" and not (sentences.is_exploratory(each) or each.note("watched"))
        ]

    @property
    def standings(self) -> list[Standing]:
        """Those that answer today's question: a guardrail with a new tolerance is judged afresh."""
        asked = {(each.measure, each.tolerance) for each in self.experiment.guardrails}
        return [
            each
            for each in (self.look.standings if self.look else ())
            if each.subject[1] == self.variant and (each.guardrail.measure, each.guardrail.tolerance) in asked
        ]

    @cached_property
    def findings(self) -> list[Finding]:
        found = [*self._of_guardrails(), *self._of_data(), *self._of_results(), *self._of_state()]
        return sorted(found, key=lambda each: (each.weight, -each.harm))

    def rank(self, action: Action) -> tuple[float, ...]:
        """The best treatment sorts first: by its action, then by its gain. Of losers, it is the worst."""
        place = get_args(Action).index(action)
        if action == "do-not-ship":
            return place, self.findings[0].weight, -self.findings[0].harm
        gains = {sentences.measure_name(each): _magnitude(each) for each in self.wins}
        return place, *(-gains.get(str(measure), -1) for measure in own_measures(self.experiment))

    def recommendation(self) -> Recommendation:
        findings = self.findings
        gravest = findings[0].weight if findings else Weight.CAVEAT
        action = self._action(gravest)
        leading = next(iter(self.wins or self.deciding), None)
        if gravest <= Weight.HARM or action == "fix-data" or leading is None:
            first, *findings = findings
            sentence, leading = first.text, first.result
        else:
            sentence = self._describe(leading)
        metrics = {name: each for source in self.sources for name, each in source.metrics.items()}
        is_unshipped = action == "do-not-ship" and self.experiment.shipped == self.variant
        is_harmless = action == "no-difference" and self._only_guards and gravest == Weight.CAVEAT
        label = "Within its guardrails" if is_harmless else LABELS[action]
        found = Recommendation(
            action=action,
            label="Roll back" if is_unshipped and gravest <= Weight.HARM else label,
            sentence=sentence,
            reasons=tuple(each.text for each in findings if each.text != sentence),
            next_step=self._next_step(action, gravest),
        )
        if leading is None:
            return found
        return replace(
            found,
            measure=sentences.measure_name(leading),
            size=size(leading, metrics[str(leading.metric)]),
            difference=leading.difference,
            relative=leading.relative,
            method=sentences.describe_method(leading.method, leading.alpha, shared=True),
        )

    @property
    def _only_guards(self) -> bool:
        """Whether it claims no gain, so that its tolerances alone say what harm is too much."""
        return not self.experiment.measures

    def _action(self, gravest: Weight) -> Action:
        is_over = self.experiment.is_finished(self.now)
        if gravest in (Weight.BREACH, Weight.HARM):
            return "do-not-ship"
        if gravest in (Weight.UNTRUSTED, Weight.FAULT) or (is_over and gravest == Weight.GAP):
            return "fix-data"
        if gravest == Weight.PENDING:
            return "wait"
        if gravest == Weight.CAVEAT and self._has_case:
            return "ship"
        if gravest == Weight.CAVEAT and self._only_guards:
            return "no-difference"
        if not is_over:
            return "wait"
        return "do-not-ship" if self.wins or self._only_guards else "no-difference"

    @property
    def _has_case(self) -> bool:
        """Whether it wins. A harm that is only tolerated still spoils that."""
        worse = any(self._tone(each) == "worse" for each in self.deciding)
        return bool(self.wins) and not (worse or self._harmful_curves)

    def _next_step(self, action: Action, gravest: Weight) -> str | None:
        state = self.experiment.state(self.now)
        is_served = state == "running" or self.experiment.shipped == self.variant
        if action == "ship" and state != "shipped":
            command = f"quantab experiment ship {self.key} {shell_word(self.variant)}"
            return f"To serve it to everyone, run `{command}`."
        if gravest in (Weight.BREACH, Weight.HARM) and is_served:
            return f"Users still get it. To serve them control, run `quantab experiment stop {self.key}`."
        return None

    def _of_guardrails(self) -> Iterator[Finding]:
        if self.look:
            yield from (self._of_standing(each, self.look) for each in self.standings if each.state != "safe")
        check = f"Run `quantab check {self.key}`."
        if not self.experiment.guardrails:
            if self.wins:
                yield Finding(Weight.CAVEAT, "It has no guardrails, so only its own measures were checked.")
        elif self.look is None or self.outdated or len(self.standings) < len(self.experiment.guardrails):
            yield Finding(
                Weight.PENDING, f"The guardrails have not been checked as things now stand. {check}"
            )
        elif is_stale(self.experiment, self.look.created, self.now):
            checked = brief_time(self.look.created)
            yield Finding(Weight.PENDING, f"The guardrails were last checked at {checked}. {check}")

    def _of_standing(self, standing: Standing, look: Analysis) -> Finding:
        metric = look.metrics[standing.guardrail.measure.metric]
        weight = Weight.BREACH if standing.state == "breached" else Weight.DOUBT
        text = view_words.describe(standing, metric, look)
        return Finding(weight, text, standing.result, sentences.severity(standing, metric))

    def _of_data(self) -> Iterator[Finding]:
        for place, source in enumerate(self.sources):
            for problem in source.health.problems:
                does = effect(problem.code)
                if source.health.importing and does.blocks_safe:
                    weight = Weight.PENDING
                elif does.blocks_safe:
                    weight = Weight.UNTRUSTED if does.withholds else Weight.FAULT
                else:
                    is_missing = does.gate != "pass" or problem.code == "no-events"
                    weight = Weight.GAP if is_missing else Weight.CAVEAT
                # The older source would repeat the problem with older counts.
                if not (place and problem.code in self.sources[0].health.codes):
                    yield Finding(weight, problem.message)

    def _of_results(self) -> Iterator[Finding]:
        for result in self.results:
            yield from self._of_result(result, result in self.deciding)
        # Only an analysis with a win is sure to have curves, so only there may they decide.
        weight = Weight.HARM if self.wins and not self._only_guards else Weight.CAVEAT
        for view in self._harmful_curves:
            if not any(
                each.metric == view.metric.name and self._tone(each) == "worse" for each in self.results
            ):
                yield Finding(weight, view.sentence)

    @property
    def _harmful_curves(self) -> list[curves.CurveView]:
        views = curves.views(self.analysis) if self.analysis and self.is_trusted else []
        return [view for view in views if view.treatment == self.variant and view.shows_harm]

    def _of_result(self, result: Result, decides: bool) -> Iterator[Finding]:
        tone, text, name = self._tone(result), self._describe(result), sentences.measure_name(result)
        breached = {each.subject for each in self.standings if each.state == "breached" and not each.since}
        if tone == "worse" and sentences.comparison(result) not in breached:
            is_tolerated = decides and self._only_guards
            yield Finding(Weight.CAVEAT if is_tolerated else Weight.HARM, text, result, _magnitude(result))
        elif tone == "changed":
            command = f"quantab metric set {shell_word(str(result.metric))} --better lower"
            ask = f"Is lower better for {result.metric}? Say so with `{command}`, or `higher`."
            yield Finding(
                Weight.CAVEAT if decides and self._only_guards else Weight.PENDING, f"{name} changed. {ask}"
            )
        elif tone == "withheld":
            yield Finding(Weight.FAULT if decides else Weight.CAVEAT, text)
        elif tone == "insufficient" and not result.mass_point:
            yield Finding(Weight.DOUBT if decides else Weight.CAVEAT, text)
        elif tone == "better" and decides and result not in self.wins:
            why = result.note("exploratory") or result.note("watched")
            yield Finding(Weight.CAVEAT, f"The gain in {name} does not count. {why.message if why else ''}")
        if (alike := result.like_for_like) and tone != "worse":
            said = sentences.like_for_like(result, self._metric(result), named=True)
            if self._tone(alike) == "worse" and not (decides and self._only_guards):
                yield Finding(Weight.HARM, said, alike, _magnitude(alike))
            elif tone == "better" and decides and self._tone(alike) != "better":
                yield Finding(Weight.CAVEAT if self._only_guards else Weight.DOUBT, said)
        if sentences.has_fewer_events(result) and not self.experiment.expect_fewer_events:
            yield Finding(Weight.DOUBT, view_words.fewer_of(self.experiment.key, result))

    def _of_state(self) -> Iterator[Finding]:
        experiment, analysis = self.experiment, self.analysis
        analysed = {sentences.measure_name(each) for each in analysis.results} if analysis else set()
        closed = experiment.window().end if experiment.is_finished(self.now) else None
        analyze = f"Run `quantab analyze {self.key}`."
        if not own_measures(experiment):
            command = f"quantab experiment set {self.key} --metric page_load:p90"
            yield Finding(Weight.PENDING, f"It has no metric that decides. Add one with `{command}`.")
        elif analysis is None:
            yield Finding(Weight.PENDING, f"It has not yet been analysed as it is now defined. {analyze}")
        elif self.declared - analysed or (closed and analysis.created < closed):
            yield Finding(Weight.PENDING, f"Its latest analysis is out of date. {analyze}")
        elif self.wins and not _has_curves(analysis):
            yield Finding(Weight.PENDING, f"Its other percentiles have not been checked for harm. {analyze}")
        # A stop is a rollback, perhaps for a cause that no metric shows.
        if (stopped := experiment.rolled_back_at) and (self.wins or self._only_guards):
            why = f": {experiment.stop_reason.rstrip('.')}" if experiment.stop_reason else ""
            resume = f"If that is settled, run `quantab experiment resume {self.key}`, or ship it."
            yield Finding(Weight.PENDING, f"It was stopped at {brief_time(stopped)}{why}. {resume}")

    def _metric(self, result: Result) -> Metric | None:
        return sentences.metric_of(self.analysis, result) if self.analysis else None

    def _tone(self, result: Result) -> sentences.Tone:
        return sentences.tone(result, self._metric(result))

    def _describe(self, result: Result) -> str:
        # It never names a segment, which may be an id: the sentence is stored where no erasure looks.
        return sentences.state(result, self._metric(result))


def _magnitude(result: Result) -> float:
    change = result.relative or result.difference or (result.mass_point and result.mass_point.difference)
    return abs(change.estimate) if change else 0


def _has_curves(analysis: Analysis) -> bool:
    """Whether it has the curves that can be had: a warehouse may give none, and a rate has none."""
    is_unavailable = any(note.code == "curve-unavailable" for note in analysis.notes)
    return bool(analysis.curves) or is_unavailable or not any(map(has_curve, analysis.metrics.values()))
