"""A guardrail's views: the same test, on chosen or reweighted events. The policy combines what they find.

Each view gives a standing that is `breached`, `safe` if it has no objection, or else undecided. A breach
needs the view's part of alpha. An objection only delays, so it can rest on a lenient test.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial

from quantab_platform.analysis.model import Standing, State, View
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.guardrail import Guardrail
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.times import from_us, to_us
from quantab_platform.evidence.protocol import EventCounts, Events, Exposed
from quantab_platform.evidence.stored.cohort import NEVER
from quantab_platform.guardrails import missing, recent
from quantab_platform.guardrails.bounds import judge
from quantab_platform.stats import activity, mix, multiplicity, sequential
from quantab_platform.stats.compare import with_like_for_like
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import Pair, Reducer
from quantab_platform.words import views as words

# Each view's part of the guardrail's alpha.
_WHOLE, _RECENT, _LIKE_FOR_LIKE, _SILENCE = 0.7, 0.2, 0.05, 0.05
# A variant that needs fewer pages by design may have this part of control's active users.
_FEWEST_BY_DESIGN = 0.1
_RECENT_DOUBT = 0.01
_UNADJUSTED_DOUBT = 0.05
# Standard errors by which treatment must fall short of events: in the whole window, and in one of many
# others.
_WHOLE_DEFICIT, _RECENT_DEFICIT = 2.33, 3.1


@dataclass(frozen=True, kw_only=True)
class Views:
    """One metric's events in one treatment and control, for any of the guardrails on that metric.

    Attributes:
        lenient: The always-valid test that can show a guardrail safe. Every guardrail must pass it, so it
            needs no correction among them.
        strict: That test, corrected among all the guardrails and treatments that could breach.
        widened: The time of the latest "ramp" or "resume", and which it was.
        start_us: The time from which `events` are complete.
    """

    experiment: Experiment
    metric: Metric
    treatment: str
    events: Events
    exposed: Exposed
    lenient: Options
    strict: Options
    now: datetime
    widened: tuple[datetime, str] | None = None
    start_us: int = -NEVER

    def standings(self, guardrail: Guardrail) -> list[Standing]:
        """What each view finds, the whole window first. Views that could change nothing are left out."""
        found = self._reduce(self.events, self._whole, guardrail)
        if found[0].state == "breached":
            return found
        found += self.recent_standings(guardrail)
        if all(standing.state == "safe" for standing in found):
            found += self._since_widening(guardrail)
        return found

    def recent_standings(self, guardrail: Guardrail) -> list[Standing]:
        """What the recent windows find, if they object."""
        return [
            standing
            for window, events in self._windows
            for standing in self._reduce(events, partial(self._recent, window), guardrail)
        ]

    def _whole(self, guardrail: Guardrail, reducer: Reducer) -> list[Standing]:
        statistic = guardrail.measure.statistic
        whole = self._test(guardrail, reducer, self.lenient, multiplicity.share(self.strict, _WHOLE))
        fair = activity.limited(reducer, statistic, self.lenient).reducer
        whole = replace(
            whole, result=whole.result.with_notes(*activity.pace_notes(fair.activity(), self.lenient))
        )
        if whole.result.note("history-unbalanced"):
            whole = replace(whole, view="unadjusted", why=words.UNBALANCED)
        others = []
        if not self.lenient.within and (dimensions := mix.changed(fair, statistic, self.lenient)):
            strict = multiplicity.share(self.strict, _LIKE_FOR_LIKE)
            alike = self._test(guardrail, reducer, self.lenient, strict, "like-for-like", within=dimensions)
            whole = replace(whole, result=with_like_for_like(whole.result, alike.result))
            if (
                whole.state == "breached"
                and alike.harm
                and alike.harm.estimate <= alike.allowed_harm(self.metric)
            ):
                whole = replace(whole, why=words.mix_caused(dimensions))
            others.append(replace(alike, why=words.like_for_like(dimensions, whole, self.metric)))
        if whole.state == "safe" and whole.result.unadjusted:
            plain = replace(self.lenient, alpha=_UNADJUSTED_DOUBT, horizon="fixed", variance_reduction=False)
            others.append(
                replace(self._test(guardrail, reducer, plain, None, "unadjusted"), why=words.UNADJUSTED)
            )
        if whole.state == "safe":
            others += self._missing(whole, fair, _WHOLE_DEFICIT, reducer)
        return [whole, *others]

    def _recent(self, window: recent.RecentWindow, guardrail: Guardrail, reducer: Reducer) -> list[Standing]:
        lenient = replace(self.lenient, alpha=_RECENT_DOUBT, horizon="fixed", correction=None)
        part = window.alpha(self.strict.alpha * _RECENT) / self.strict.alpha
        strict = multiplicity.share(replace(self.strict, horizon="fixed"), part)
        found = replace(self._judge(guardrail, reducer, lenient, "recent"), since=from_us(window.start_us))
        if found.state == "breached":
            found = replace(self._judge(guardrail, reducer, strict, "recent"), since=found.since)
            state: State = "breached" if found.state == "breached" else "watching"
            return [replace(found, state=state, why=words.recent(found, self.metric))]
        if found.harm is None:
            return []
        # Only its estimate is held against the tolerance: a short window could never show that it is within.
        estimate = replace(found, harm=replace(found.harm, high=found.harm.estimate))
        fair = activity.limited(reducer, guardrail.measure.statistic, lenient).reducer
        return self._missing(estimate, fair, _RECENT_DEFICIT)

    def _since_widening(self, guardrail: Guardrail) -> list[Standing]:
        if self.widened is None or to_us(self.widened[0]) <= (self.exposed.first_us or 0):
            return []
        since, how = self.widened
        found = self._reduce(self._events_since_widening, self._whole, guardrail)
        why = words.not_yet_since(how, since)
        return [
            replace(each, state="watching", view="recent", since=since, why=why)
            for each in found
            if each.state != "safe"
        ]

    def _missing(
        self, seen: Standing, fair: Reducer, critical: float, reducer: Reducer | None = None
    ) -> list[Standing]:
        """Count the events that treatment lacks as the worst, if there is a sign that it lacks any."""
        if self.metric.per_user or self.experiment.expect_fewer_events:
            return []
        pace = activity.Pace.of(
            fair.activity(), (self.exposed.users[self.experiment.control], self.exposed.users[self.treatment])
        )
        if pace is None or seen.harm is None or not pace.control:
            return []
        allowed, deficit = seen.allowed_harm(self.metric), pace.control - pace.treatment
        why = words.fewer_events(self.experiment.key, pace.control, pace.treatment)
        if deficit <= critical * pace.error:
            if reducer is None or not self._body_is_slower(seen, reducer):
                return []
            deficit, why = deficit + missing.DOUBT * pace.error, words.body_slower(self.experiment.key, seen)
        harm = missing.as_worst(seen, self.metric, fair, max(deficit, 0) / pace.control)
        if harm.high < allowed:
            return []
        return [replace(seen, state="watching", view="missing-as-worst", harm=harm, detectable=None, why=why)]

    def _body_is_slower(self, seen: Standing, reducer: Reducer) -> bool:
        """Say whether the fast events may be harmed past the tolerance although the slow ones seem not to be.

        That is how abandoned loads look long before their number can be told from chance.
        """
        level = missing.body_level(seen, self.metric, reducer)
        if level is None or seen.result.control.estimate is None:
            return False
        relative = seen.allowed_harm(self.metric) / (1 if seen.relative else seen.result.control.estimate)
        options = replace(self.lenient, alpha=_UNADJUSTED_DOUBT, horizon="fixed")
        return (
            judge(reducer, Statistic("quantile", level), options, tolerance=relative, relative=True).state
            != "safe"
        )

    def _test(
        self,
        guardrail: Guardrail,
        reducer: Reducer,
        lenient: Options,
        strict: Options | None,
        view: View = "whole",
        within: tuple[str, ...] = (),
    ) -> Standing:
        """Judge leniently, and where that finds a breach, again by the test that may declare one."""
        within = within or lenient.within
        found = self._judge(guardrail, reducer, replace(lenient, within=within), view)
        if found.state == "breached":
            if strict is None:
                return replace(found, state="watching")
            return self._judge(guardrail, reducer, replace(strict, within=within), view)
        if strict is None or found.detectable is None:
            return found
        events, allowed = (
            found.result.control.events + found.result.treatment.events,
            found.allowed_harm(self.metric),
        )
        first, second = (
            sequential.critical_value(replace(each, alternative="greater"), events)
            for each in (lenient, strict)
        )
        return replace(found, detectable=allowed + (found.detectable - allowed) * second / first)

    def _judge(self, guardrail: Guardrail, reducer: Reducer, options: Options, view: View) -> Standing:
        statistic, tolerance = guardrail.measure.statistic, guardrail.tolerance
        found = judge(
            reducer,
            statistic,
            options,
            better=self.metric.better,
            tolerance=tolerance.margin(self.metric, statistic),
            relative=tolerance.relative,
            metric=self.metric.name,
            variants=self._arms,
        )
        standing = Standing(guardrail=guardrail, view=view, **vars(found))
        hit_value = found.result.method.parameters.get("hit_value")
        if (
            found.harm
            and tolerance.unit == "pp"
            and statistic.kind == "mean"
            and self.metric.unit != "%"
            and hit_value != 1
        ):
            return replace(standing, state="insufficient-data", harm=None, detectable=None, why=words.NO_RATE)
        if (
            found.state == "safe"
            and self.metric.per_user
            and self.metric.better == "higher"
            and not found.result.control.estimate
        ):
            return replace(standing, state="watching", why=words.NO_EVENTS)
        stuck = tolerance.relative and not found.relative and found.state == "watching"
        return replace(standing, why=words.NO_RATIO) if stuck else standing

    def _reduce(
        self, events: Events, view: Callable[[Guardrail, Reducer], list[Standing]], guardrail: Guardrail
    ) -> list[Standing]:
        return events.reduce(self.treatment, partial(view, guardrail))

    @property
    def _arms(self) -> Pair[str]:
        return self.experiment.control, self.treatment

    @cached_property
    def _windows(self) -> list[tuple[recent.RecentWindow, Events]]:
        """Longest first, so that each is cut from the one before."""
        events, found = self.events, []
        if self.metric.per_user:
            windows = recent.ending(min(self.exposed.newest_us or 0, to_us(self.now)), self.exposed)
        else:
            windows = recent.windows(self.events.presence, self.exposed, self._arms)
        for window in (window for window in windows if window.start_us >= self.start_us):
            events = events.during(window.start_us, window.end_us)
            found.append((window, events))
        return found

    @cached_property
    def _events_since_widening(self) -> Events:
        """Those dated ahead are left out, since a fast clock may have sent them before it."""
        assert self.widened
        return self.events.during(to_us(self.widened[0]), to_us(self.now) + 1)


def silences(
    whole: Standing,
    experiment: Experiment,
    metric: Metric,
    counts: EventCounts,
    exposed: Exposed,
    strict: Options,
    unsure_until: datetime | None,
) -> Iterator[Standing]:
    """Find an arm that has all but stopped sending. Rows up to `unsure_until` are not loaded in full."""
    arms = (experiment.control, whole.result.treatment.variant)
    usual = _FEWEST_BY_DESIGN if experiment.expect_fewer_events else 1.0
    for silence in recent.silences(counts, exposed, arms, strict.alpha * _SILENCE, usual):
        since = None if silence.since_us is None else from_us(silence.since_us)
        # Fewer users with an event is a per-user metric's outcome, and an emergency only if it is sudden and
        # bad.
        if metric.per_user and not (since and silence.is_breach and metric.better == "higher"):
            continue
        # Files are loaded in the order of their user ids, so half of one may lack a whole variant.
        if unsure_until is None or (since and since > unsure_until):
            yield replace(
                whole,
                state="breached" if silence.is_breach else "watching",
                view="recent" if since else "whole",
                since=since,
                why=words.silence(metric, arms, silence.seen, silence.exposed, since),
            )
