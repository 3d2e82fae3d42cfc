from dataclasses import replace

from quantab_platform.domain.batch import Batch

PLAIN = Batch(kind="events", names=["a"], user_ids=["u"], identities=["1"], times_us=[5], values=[0.0])
RICH = replace(PLAIN, user_ids=[None], anonymous_ids=["d"], skews_us=[7], labels={"page": ["/"]})


def test_joining_fills_the_columns_that_a_batch_lacks():
    joined = PLAIN.followed_by(RICH, PLAIN)

    assert joined.anonymous_ids == [None, "d", None]
    assert joined.skews_us == [0, 7, 0]
    assert joined.labels == {"page": [None, "/", None]}
    assert PLAIN.followed_by(PLAIN).skews_us is None


def test_selecting_takes_a_joined_batch_apart_again():
    joined = PLAIN.followed_by(RICH)

    assert joined.select([False, True]) == RICH
    assert not joined.select([False, False])
