"""What each problem with an experiment's data does: to verdicts, to guardrails, to the gate and to alerts."""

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


def effect(code: str) -> Effect:
    """A code that is not in the table only warns, or acts on one metric alone, as `rare-share` does."""
    return EFFECTS.get(code, _WARNING)
