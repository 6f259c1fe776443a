import numpy as np
import pytest
import torch

from quantcal_worker.plan.types import Plan
from tests.support.channels import assert_stats_agree, stored_channel_stats
from tests.support.families import EXPERTS, FAMILIES

NOT_QUANTIZED = ("gate", "eh_proj", "kv_b_proj", "k_cache", "v_cache")


def samples_with_moments(output):
    plan = Plan.model_validate_json(next(output.glob("work/*/plan-*.json")).read_bytes())
    return sum(len(unit.lengths) for unit in plan.units if unit.moments)


@pytest.mark.parametrize("family", FAMILIES)
def test_channels_agree_with_transformers(output, seen_by_transformers, family):
    folder = output(family, "per-head")
    seen = {k.replace(".mtp_block.", "."): v for k, v in seen_by_transformers(family).items()}
    stored, samples = stored_channel_stats(folder), samples_with_moments(folder)
    assert sorted(stored) == sorted(
        site
        for site in seen
        if site.split(".")[-1] not in NOT_QUANTIZED and not site.split(".")[-2].isdigit()
    )
    for site, stats in stored.items():
        if site.endswith(".experts.down_proj"):
            keys = (site.replace("experts.", f"experts.{expert}.") for expert in range(EXPERTS))
            routed = [torch.cat(seen[key][:samples]) for key in keys]
            assert (stats.amax, stats.hessian_blocks) == (None, None)
            assert stats.tokens.tolist() == [len(rows) for rows in routed]
            squares = torch.stack([rows.square().mean(0) for rows in routed])
            np.testing.assert_allclose(stats.mean_square, squares, rtol=1e-3, err_msg=site)
        else:
            # What the experts take, each token once, is what their router takes.
            pieces = seen[site.replace(".experts.gate_up_proj", ".gate")]
            summed = sum(map(len, pieces[:samples]))
            assert_stats_agree(stats, torch.cat(pieces), summed, tolerance=3e-4)
