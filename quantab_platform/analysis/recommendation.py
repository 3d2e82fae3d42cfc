"""What to do with an experiment, as it is stored and sent. `reporting.advice` has the rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from quantab_platform.domain.codec import Document
from quantab_platform.stats.results import Interval

Action = Literal["ship", "wait", "no-difference", "do-not-ship", "fix-data"]


@dataclass(frozen=True, kw_only=True)
class Recommendation(Document):
    """The `action` for the variant that does best, with its `label` and the finding behind it in words.

    `reasons` are all that speaks against shipping it, besides the `sentence`. `variant` is None where the
    action does not single one out, and `variants` has the action for each treatment. `measure` is the one
    that the sentence is about: `difference` is in its unit, `relative` a fraction of control, and `size` both
    in words.
    """

    action: Action
    variant: str | None = None
    label: str
    sentence: str
    reasons: tuple[str, ...] = ()
    next_step: str | None = None
    measure: str | None = None
    size: str | None = None
    difference: Interval | None = None
    relative: Interval | None = None
    method: str | None = None
    variants: Mapping[str, Action] = field(default_factory=dict)

    @property
    def headline(self) -> str:
        """The label, with the variant where the action is about one: `Ship treatment`."""
        return f"{self.label} {self.variant}" if self.action in ("ship", "do-not-ship") else self.label
