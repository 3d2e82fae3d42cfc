"""What summarises a metric: a quantile, the mean, or the share of users over a threshold."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, Self

from quantab_platform.errors import InputError

_PATTERN = re.compile(r"mean|p(?P<percent>\d{1,3}(\.\d{1,9})?)|over(?P<threshold>-?\d{1,15}(\.\d{1,15})?)")


@dataclass(frozen=True)
class Statistic:
    """A summary of values. `parameter` is a quantile's level as a fraction, or the threshold of `over`."""

    kind: Literal["quantile", "mean", "over"]
    parameter: float = 0.0

    @classmethod
    def parse(cls, text: "str | Statistic") -> Self:
        match = _PATTERN.fullmatch(str(text).strip().lower())
        if match is None:
            raise InputError(f"Unknown statistic {text!r}. Use one like p50, p90, p99.9, mean or over3000.")
        if match["threshold"]:
            return cls("over", float(match["threshold"]))
        if not match["percent"]:
            return cls("mean")
        level = float(Decimal(match["percent"]) / 100)
        if not 0 < level < 1:
            raise InputError(f"The percentile in {text!r} must lie strictly between 0 and 100.")
        return cls("quantile", level)

    def __str__(self) -> str:
        if self.kind == "mean":
            return "mean"
        prefix, scale = ("p", 100) if self.kind == "quantile" else ("over", 1)
        return f"{prefix}{(Decimal(repr(self.parameter)) * scale).normalize():f}"
