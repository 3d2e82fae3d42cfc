"""Choosing few enough points of a growing history that still span all of it."""

from collections.abc import Sequence

from quantab_platform.domain.times import HOUR_US


def spread(rows: Sequence[tuple[int, int]], most: int) -> set[int]:
    """Of (id, time) pairs in order, at most `most` ids: the first of each equal slice of time, and the last.

    Dropping every second row instead would thin the early days again and again, until none was left. Slices
    nest, so thinning as a history grows leaves no longer gaps than thinning it once would.
    """
    if len(rows) <= most:
        return {row_id for row_id, _ in rows}
    width_us = HOUR_US >> 10
    while len(firsts := {at_us // width_us: row_id for row_id, at_us in reversed(rows)}) >= most:
        width_us *= 2
    return {*firsts.values(), rows[-1][0]}
