import pytest

from quantcal_worker.model.tensor_parallel import heads_of_rank


@pytest.mark.parametrize(
    ("total", "ranks", "expected"),
    [
        (8, 1, [range(8)]),
        (8, 4, [range(2), range(2, 4), range(4, 6), range(6, 8)]),
        (2, 4, [range(1), range(0), range(1, 2), range(0)]),
        (1, 2, [range(1), range(0)]),
    ],
)
def test_each_head_belongs_to_one_rank(total, ranks, expected):
    local = max(1, total // ranks)
    assert [heads_of_rank(total, local, rank, ranks) for rank in range(ranks)] == expected
