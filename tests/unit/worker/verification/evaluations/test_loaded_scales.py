import pytest

from quantcal_worker.verification.evaluations.loaded_scales import find_mismatches, over_all_experts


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


@pytest.mark.parametrize(
    ("held", "wrong"),
    [([0.1, 0.2], ["mlp.down_proj"]), ([1.0, 0.2], ["mlp.down_proj", "mlp.experts.down_proj"])],
)
def test_one_expert_parallel_rank_must_hold_the_experts_largest_scale(held, wrong):
    sites = ("mlp.down_proj", "mlp.experts.down_proj")
    ranks = over_all_experts([{site: [scale] for site in sites} for scale in held])
    assert list(find_mismatches({site: [0.2] for site in sites}, ranks)) == wrong
