"""Which variant a user gets. The rule is GrowthBook's hash version 2, so its SDKs agree with ours."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from quantab_platform.domain.codec import Document, about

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
class Split(Document):
    """A running experiment."""

    key: str = about("Its key, and the seed of the hash.")
    variants: tuple[str, ...] = about("Names, with the control first.")
    weights: tuple[float, ...] = about("Shares that sum to 1.")
    coverage: float = about("The share of users who enter.")
    id: Literal["user_id", "anonymous_id"] = about("The field to hash.")
    phase: int = about("Exposures must be logged again when it changes.")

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
class Config(Document):
    """What clients need to assign users."""

    hash_version: int = about("The version of GrowthBook's hash.")
    experiments: tuple[Split, ...] = about("A Split for each running experiment.")
    controls: Mapping[str, str] = about(
        'For those not running, what everyone gets: a shipped variant, or a control not named "control".'
    )
