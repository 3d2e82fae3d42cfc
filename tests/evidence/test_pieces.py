import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantab_platform.evidence.stored import pieces


@given(st.lists(st.integers(0, 9), max_size=20), st.integers(-1, 10), st.integers(-1, 10))
def test_a_stretch_of_time_has_its_events_in_order_whichever_runs_hold_them(times, start, end):
    rows = np.arange(len(times))
    piece = pieces.Piece(rows.astype(np.int32), rows * 1.0, np.array(times, np.int64), {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "_RUN", 3)
        found = piece.during(start, end, piece.spans())
    assert found.users.tolist() == [row for row, time in enumerate(times) if start <= time < end]
