import hashlib
import math

import pytest
import torch

from tests.support import reference
from tests.support.families import EXPERTS, FAMILIES, TOP_K
from tests.support.jobs import LENGTHS, SEARCH, SEARCHED, artifact, run_here, write_job
from tests.support.models import write_tiny_model
from tests.support.search import search_errors


@pytest.mark.parametrize(
    ("family", "granularity"),
    [("llama", "per-tensor"), *((family, "per-head") for family in (*FAMILIES, "gemma3n"))],
)
def test_ranges_and_counts_agree_with_transformers(
    output, seen_by_transformers, family, granularity
):
    seen, folder = seen_by_transformers(family), output(family, granularity)
    expected = reference.ranges(seen, granularity == "per-head")
    assert "model.layers.1.self_attn.attn.k_cache" in expected
    reference.assert_ranges_agree(reference.stored_ranges(folder), expected, tolerance=1e-4)
    assert reference.stored_counts(folder) == reference.token_counts(seen)


def test_each_matmul_of_a_sparse_layer_counts_every_token_top_k_times(output):
    counts = reference.stored_counts(output("hy3", "per-head"))
    for block in ("model.layers.1.mlp", "model.layers.2.mtp_block.mlp"):
        for matmul in ("gate_up_proj", "down_proj"):
            each = [counts[f"{block}.experts.{expert}.{matmul}"] for expert in range(EXPERTS)]
            assert sum(each) == TOP_K * sum(LENGTHS)


def test_a_layer_that_shares_a_cache_takes_its_targets_scales(output):
    scales = artifact(output("gemma3n", "per-head"), "kv_cache_tuned_scales_per_head.json")
    by_layer = [[v for key, v in scales.items() if f".layers.{n}." in key] for n in range(4)]
    assert by_layer[2:] == by_layer[:2]
    assert by_layer[0] != by_layer[1]


def test_an_expert_that_no_token_reaches_takes_its_layers_range(tmp_path, rows, capsys):
    def starve(tensors):
        tensors["model.layers.1.mlp.expert_bias"][2] = -10

    model = write_tiny_model(tmp_path / "source", "hy3", edit=starve)
    folder = run_here(write_job(tmp_path, model, rows, calibration={"mtp": "disabled"}))
    assert "1 of the experts, such as model.layers.1.mlp.experts.2" in capsys.readouterr().err
    ranges = artifact(folder, "moe_expert_stats.json")
    for matmul in ("gate_up_proj", "down_proj"):
        starved, layer = (f"model.layers.1.mlp.experts.{key}" for key in (f"2.{matmul}", matmul))
        assert reference.stored_counts(folder)[starved] == 0
        assert ranges[starved] == ranges[layer]
    assert all(math.isfinite(end) for bounds in ranges.values() for end in bounds.values())
    assert not list(folder.glob("calibration/mtp_*"))


def test_the_search_agrees_with_brute_force_over_the_raw_values(output, seen_by_transformers):
    multipliers = artifact(output("llama"), "kv_scale_multipliers.json")
    scales = artifact(output("llama"), "kv_cache_tuned_scales.json")
    assert len(multipliers) == len(scales) == 4
    for key, chosen in multipliers.items():
        pieces = seen_by_transformers("llama")[key]
        amax = float(torch.cat(pieces).abs().max())
        searched = torch.cat(pieces[:SEARCHED])
        errors = search_errors(searched.bfloat16(), amax, SEARCH)
        (best,) = (multiplier for multiplier in errors if multiplier == pytest.approx(chosen))
        # A value that vLLM and transformers round apart can decide a tie as close as this.
        assert errors[best] == pytest.approx(min(errors.values()), rel=2e-4)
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
