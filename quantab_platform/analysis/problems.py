"""What each problem with an experiment's data does: to verdicts, to guardrails, to the gate and to alerts."""

from collections.abc import Iterable
from typing import Literal, NamedTuple


class Effect(NamedTuple):
    """The consequences of one health code. No code ever silences a breach."""

    withholds: bool = False
    """The arms may differ for reasons other than the variant, so no verdict is given."""
    blocks_safe: bool = False
    gate: Literal["pass", "undecided", "fail"] = "pass"
    """The best that `check` can say."""
    alert: tuple[str, str] | None = None
    """The kind and title of its alert. A failed A/A check and a quiet feed raise theirs between looks."""


HEALTH_FAILED, AA_FAILED = "health-failed", "aa-failed"
_WARNING = Effect()
EFFECTS = {
    "sample-ratio": Effect(True, True, "fail", (HEALTH_FAILED, "the sample ratio is off")),
    "split-drift": Effect(True, True, "fail", (HEALTH_FAILED, "the split changed over time")),
    "measured-share": Effect(True, True, "fail", (HEALTH_FAILED, "the variants are not measured alike")),
    "aa-failed": Effect(True, True, "fail"),
    "import-unfinished": Effect(True, True, "undecided", (HEALTH_FAILED, "an import was interrupted")),
    "multiple-exposures": Effect(
        False, True, "undecided", ("multiple-exposures", "too many users saw several variants")
    ),
    "live-aa-difference": Effect(True, True, "fail", (AA_FAILED, "the live A/A test found a difference")),
    "disguised-failures": Effect(
        True, True, "undecided", (HEALTH_FAILED, "a variant sends values that look like failures")
    ),
    "negative-values": Effect(blocks_safe=True, gate="undecided"),
    "stale": Effect(gate="undecided"),
    "no-exposures": Effect(gate="undecided"),
}


_NAMES = {
    "split-drift": "steady split",
    "measured-share": "share of users measured",
    "rare-share": "share of users with this metric",
    "aa-failed": "A/A",
    "live-aa-difference": "live A/A",
    "import-unfinished": "unfinished import",
    "multiple-exposures": "users in several variants",
}
# Why an event or an exposure does not count, in words.
DROPPED = {
    "outside_window": "outside the window",
    "unusable_time": "without a usable time",
    "missing_variant": "without a variant",
    "missing_id": "without the experiment's id",
    "not_exposed": "from users who were not exposed",
    "excluded_user": "from users who were left out",
    "before_exposure": "before the user's exposure",
    "after_window": "after the metric's window",
    "paused": "while the experiment was stopped",
}


def in_words(codes: Iterable[str]) -> str:
    """Name the checks that failed, for people."""
    return ", ".join(_NAMES.get(code, code.replace("-", " ")) for code in sorted(codes))


def effect(code: str) -> Effect:
    """A code that is not in the table only warns, or acts on one metric alone, as `rare-share` does."""
    return EFFECTS.get(code, _WARNING)
