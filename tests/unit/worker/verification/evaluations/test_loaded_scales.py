import pytest

from quantcal_worker.verification.evaluations.loaded_scales import find_mismatches


@pytest.mark.parametrize(
    ("ranks", "problem"),
    [
        ([[0.1, 0.2]], None),
        ([[0.1], [0.2]], None),
        ([[0.1], [0.1], [0.2], [0.2]], None),
        ([[0.1], [0.1]], "0.1 in place of 0.2"),
        ([[0.2]], "0.2 in place of 0.1, 0.2"),
        ([[]], "no scale in place of 0.1, 0.2"),
    ],
)
def test_each_rank_must_hold_its_own_heads_scales(ranks, problem):
    found = find_mismatches({"k": [0.1, 0.2]}, [{"k": held} for held in ranks])
    assert found.get("k") == problem
