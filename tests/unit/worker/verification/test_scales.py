import pytest

from quantcal_worker.verification import scales


@pytest.mark.parametrize(
    ("ranks", "problem"),
    [
        ([[0.1, 0.2]], None),
        ([[0.1], [0.2]], None),
        ([[0.1], [0.1], [0.2], [0.2]], None),
        ([[0.1], [0.1]], "it holds 0.1 in place of 0.2"),
        ([[0.2]], "it holds 0.2 in place of 0.1, 0.2"),
        ([[]], "it holds no scale in place of 0.1, 0.2"),
    ],
)
def test_each_rank_must_hold_its_own_heads_scales(ranks, problem):
    failure = scales.not_loaded({"k": [0.1, 0.2]}, [{"k": held} for held in ranks])
    assert (failure and failure.message.partition(": ")[2]) == problem
