import hashlib

import pytest
import torch

from tests.support import reference
from tests.support.jobs import LENGTHS, SEARCH, SEARCHED, artifact
from tests.support.search import search_errors


@pytest.mark.parametrize(
    ("family", "granularity"),
    [("llama", "per-tensor"), ("llama", "per-head"), ("qwen3", "per-head")],
)
def test_ranges_agree_with_transformers(output, seen_by_transformers, family, granularity):
    expected = reference.ranges(seen_by_transformers(family), granularity == "per-head")
    actual = artifact(output(family, granularity), "activation_stats.json")
    assert "model.layers.1.self_attn.attn.v_cache" in actual
    reference.assert_ranges_agree(actual, expected, tolerance=1e-4)


def test_the_search_agrees_with_brute_force_over_the_raw_values(output, seen_by_transformers):
    multipliers = artifact(output("llama"), "kv_scale_multipliers.json")
    scales = artifact(output("llama"), "kv_cache_tuned_scales.json")
    assert len(multipliers) == len(scales) == 4
    for key, chosen in multipliers.items():
        pieces = seen_by_transformers("llama")[key]
        amax = float(torch.cat(pieces).abs().max())
        searched = torch.cat(pieces[:SEARCHED])
        errors = search_errors(searched.bfloat16(), amax, SEARCH)
        best = min(errors, key=errors.get)
        assert chosen == pytest.approx(best)
        tuned = scales[key.replace(".attn.", ".") + ".scale"]
        assert tuned == pytest.approx(2 * amax / 448 * best, rel=1e-4)

        # Counting float32 values as bfloat16 costs next to nothing.
        unrounded = search_errors(searched, amax, SEARCH)
        assert unrounded[best] <= 1.01 * min(unrounded.values())


def test_the_manifest_vouches_for_each_file_and_each_token(output):
    manifest = artifact(output("llama"), "manifest.json")
    assert (manifest["formatVersion"], manifest["dummyWeights"]) == (1, False)
    assert (manifest["samples"], manifest["tokens"]) == (len(LENGTHS), sum(LENGTHS))
    ranges = artifact(output("llama"), "activation_stats.json")
    assert manifest["tokenCounts"] == dict.fromkeys(ranges, sum(LENGTHS))
    assert manifest["files"] == {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in (output("llama") / "calibration").glob("[!.]*")
        if path.name != "manifest.json"
    }
