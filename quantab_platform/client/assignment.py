"""Which variant a user gets. The rule is GrowthBook's hash version 2, so its SDKs agree with ours."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

DEFAULT_CONTROL = "control"

_FNV_OFFSET = 0x811C9DC5
_FNV_PRIME = 0x01000193


def _fnv1a(text: str) -> int:
    # The hash runs over UTF-16 code units, because it was defined in JavaScript.
    encoded = text.encode("utf-16-le", "surrogatepass")
    state = _FNV_OFFSET
    for low, high in zip(encoded[::2], encoded[1::2], strict=True):
        state = ((state ^ (low | high << 8)) * _FNV_PRIME) & 0xFFFFFFFF
    return state


def bucket(seed: str, unit: str) -> float:
    """A number in [0, 1) that depends only on the two texts."""
    return _fnv1a(str(_fnv1a(seed + unit))) % 10_000 / 10_000


@dataclass(frozen=True, kw_only=True)
class Split:
    """One running experiment. `weights` sum to 1, and `id` names the field that it randomizes."""

    key: str
    variants: tuple[str, ...]
    weights: tuple[float, ...]
    coverage: float
    id: str
    phase: int

    def choose(self, unit: str) -> str | None:
        """The unit's variant, or None if coverage leaves it out."""
        point = bucket(self.key, unit)
        start = 0.0
        for variant, weight in zip(self.variants, self.weights, strict=True):
            # Each range grows from a fixed start, so raising coverage moves nobody.
            if start <= point < start + self.coverage * weight:
                return variant
            start += weight
        return None


@dataclass(frozen=True)
class Config:
    """The answer of `GET /v1/config`. `controls` is for experiments that are not running."""

    splits: Mapping[str, Split] = field(default_factory=dict)
    controls: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Self:
        splits = {
            entry["key"]: Split(
                key=entry["key"],
                variants=tuple(entry["variants"]),
                weights=tuple(entry["weights"]),
                coverage=entry["coverage"],
                id=entry["id"],
                phase=entry["phase"],
            )
            for entry in document["experiments"]
        }
        return cls(splits, dict(document["controls"]))
