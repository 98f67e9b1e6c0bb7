import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from flowlm.data.order import rank_positions, step_rows

quick = settings(derandomize=True, max_examples=60, deadline=None)


@quick
@given(st.integers(0, 2**40), st.integers(1, 40), st.integers(1, 90))
def test_each_row_comes_once_an_epoch(seed, batch, rows):
    stream = np.concatenate([step_rows(seed, step, batch, rows) for step in range(3 * rows // batch + 1)])
    for epoch in stream[: 3 * rows].reshape(3, rows):
        assert sorted(epoch) == list(range(rows))


@quick
@given(st.integers(1, 70), st.integers(1, 20), st.integers(1, 9))
def test_ranks_share_a_step_exactly(batch, micro_batch, ranks):
    shares = [rank_positions(batch, micro_batch, rank, ranks) for rank in range(ranks)]
    pieces = [piece for share in shares for piece in share]
    assert sorted(np.concatenate(pieces)) == list(range(batch))
    assert len({len(share) for share in shares}) == 1
    assert max(map(len, pieces)) <= micro_batch
    totals = [sum(map(len, share)) for share in shares]
    assert max(totals) - min(totals) <= 1


def test_the_shuffle_is_global_and_differs_by_epoch_and_seed():
    rows, batch = 100_000, 500
    first = step_rows(0, 0, batch, rows)
    assert len(set(first // 2048)) == 49  # every shard
    for other in (step_rows(0, rows // batch, batch, rows), step_rows(1, 0, batch, rows)):
        assert len(set(first) & set(other)) < 15
