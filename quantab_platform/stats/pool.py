"""The users around a quantile, merged into groups whose members a resample cannot tell apart."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np

from quantab_platform.stats.labels import mix
from quantab_platform.stats.reducer import Floats, Ints, Window


def exact_level(level: float) -> Fraction:
    """Give a level as the fraction that was meant, small enough for 64-bit ranks."""
    return Fraction(level).limit_denominator(10**6)


@dataclass(frozen=True)
class Pool:
    """One arm, seen through the window [low, high] around its quantile at `level`.

    Group g holds `sizes[g]` users. Each has the events `values[owners == g]`, in rising order. Their other
    events matter only through `surplus[g]`: the count below the window less level × the count of all,
    times the level's denominator, so that ranks stay exact integers.

    `narrow` puts the groups in an order that depends on nothing but the data's ranks: single users with an
    event in the window, then larger groups with one, then groups with none. Random draws therefore meet the
    same users whatever the order of the rows, the users' labels or the unit of measurement.
    """

    level: Fraction
    low: float
    high: float
    values: Floats
    owners: Ints
    sizes: Ints
    surplus: Ints

    @classmethod
    def of(cls, window: Window, level: float, bounds: tuple[float, float]) -> Self:
        exact = exact_level(level)
        surplus = window.below * exact.denominator - window.events * exact.numerator
        return cls(exact, *bounds, window.values, window.kinds, window.copies, surplus)

    def narrow(self, low: float, high: float) -> tuple["Pool", Ints]:
        """Give the pool of a window inside this one, and the group there that each group here joins."""
        count = len(self.sizes)
        passed = np.bincount(self.owners[self.values < low], minlength=count)
        surplus = self.surplus + passed * self.level.denominator
        inside = (self.values >= low) & (self.values <= high)
        values, owners = self.values[inside], self.owners[inside]
        ranks = np.unique(values, return_inverse=True)[1]

        # A sum of hashes identifies a user's ranks in any order, barring a 2⁻⁶⁴ collision.
        signatures = mix((2 * surplus + 1).view(np.uint64))
        np.add.at(signatures, owners, mix((2 * ranks).astype(np.uint64)))
        _, members, groups = np.unique(signatures, return_index=True, return_inverse=True)
        sizes = np.bincount(groups, self.sizes).astype(np.int64)
        present = np.bincount(owners, minlength=count)[members] > 0
        order = np.argsort(np.where(present, sizes > 1, 2), kind="stable")
        groups = np.argsort(order)[groups]
        members = members[order]

        # One member's events stand for the whole group.
        kept = np.flatnonzero(members[groups[owners]] == owners)
        pool = Pool(self.level, low, high, values[kept], groups[owners[kept]], sizes[order], surplus[members])
        return pool, groups
