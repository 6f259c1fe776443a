"""Other schemes, formats and settings, on the families in which they take a path of their own."""

import pytest

from tests.support import reference
from tests.support.family_checks import FamilyRuns, image_divergence
from tests.support.jobs import artifact, report_in, run_here, write_job
from tests.support.modern import write_modern_model
from tests.support.pictures import data_uri, noise, saved
from tests.support.saving import jsonl

TOWERS = ["qwen3_vl", "gemma3", "gemma4", "llama4", "mistral3", "idefics3"]


@pytest.mark.parametrize("family", TOWERS)
def test_the_fp8_format_leaves_the_tower_in_16_bits(tmp_path, family):
    runs = FamilyRuns(family, tmp_path, verification={"enabled": False})
    output = runs.run("fp8", {"scheme": "fp8-dynamic", "format": "fp8"})
    assert image_divergence(output / "model", runs.source, "cpu") < 0.1


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3_text", "phi3", "nemotron_h", "llama4"])
def test_a_static_scale_follows_the_smoothed_input(tmp_path, family):
    report = report_in(FamilyRuns(family, tmp_path).run("int8", {"scheme": "int8-static"}))
    assert report["served"]
    assert report["kl"] < 0.03


@pytest.mark.parametrize(
    ("family", "rules"),
    [
        ("qwen3_5_moe", ["model.layers.0.linear_attn", "layers.1.mlp", "mtp.layers.0.self_attn"]),
        ("gemma4_moe", ["layers.1.self_attn", "layers.0.experts"]),
        ("llama4", ["experts", "layers.0.self_attn"]),
        ("nemotron_h_latent", ["backbone.layers.0", "backbone.layers.3", "mtp.layers.1"]),
        ("gpt_oss", ["layers.0"]),
        ("glm4_moe", ["layers.2.mlp"]),
        ("phi3", ["qkv_proj"]),
        ("minimax_m2", ["layers.1.block_sparse_moe"]),
        ("qwen3_next", ["layers.0.mlp.experts", "mtp.layers.0.mlp"]),
        ("qwen3_vl_moe", ["layers.0.mlp"]),
        ("gemma3", ["layers.0.mlp"]),
        ("mistral3", ["layers.0.self_attn"]),
        ("idefics3", ["layers.1"]),
    ],
)
@pytest.mark.parametrize("form", ["compressed-tensors", "fp8"])
def test_vllm_finds_what_is_ignored(tmp_path, family, rules, form):
    quantization = {"scheme": "fp8-static", "format": form, "ignore": rules, "kvCache": {}}
    report = report_in(FamilyRuns(family, tmp_path).run("ignoring", quantization))
    assert report["served"]
    assert report["kl"] < 0.08
    assert not [note for note in report["notes"] if "matches no" in note]


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_moe", "nemotron_h", "gpt_oss_mxfp4"])
def test_an_emulation_agrees_with_the_served_checkpoint(tmp_path, monkeypatch, family):
    runs = FamilyRuns(family, tmp_path)
    served = report_in(runs.output("fp8-static"))
    monkeypatch.setattr("quantcal_worker.planning.verification.why_emulated", lambda _: "a test")
    emulated = report_in(runs.run("emulated", {"scheme": "fp8-static", "kvCache": {}}))
    assert (served["served"], emulated["served"]) == (True, False)
    assert not [note for note in emulated["notes"] if "not found" in note]
    assert emulated["kl"] == pytest.approx(served["kl"], rel=0.4)


@pytest.mark.usefixtures("forked_tp_workers")
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_moe", "nemotron_h", "llama4"])
def test_two_ranks_give_the_ranges_of_one(tmp_path, family):
    runs = FamilyRuns(family, tmp_path, calibration={"kvCache": {"granularity": "per-head"}})
    quantization = {"scheme": "fp8-static", "kvCache": {}}
    one = runs.run("one", quantization, verification={"enabled": False})
    two = runs.run("two", quantization, parallelism={"tensorParallel": 2})
    assert reference.stored_counts(two) == reference.stored_counts(one)
    reference.assert_ranges_agree(*map(reference.stored_ranges, (two, one)), tolerance=1e-3)
    assert report_in(two)["served"]


def test_gemma3_takes_any_line_breaks_beside_an_image(tmp_path):
    breaks = ["\n" * count for count in range(5)]
    texts = [f"A{before}<start_of_image>{after}B" for before in breaks for after in breaks]
    rows = [{"text": text, "image": data_uri(saved(noise(0)))} for text in texts]
    twice = "\n".join(["<start_of_image>"] * 2)
    rows.append({"text": twice, "images": [data_uri(saved(noise(seed))) for seed in (1, 2)]})
    (tmp_path / "rows.jsonl").write_bytes(jsonl(rows))
    model = write_modern_model(tmp_path / "source", "gemma3")
    job = write_job(tmp_path, model, tmp_path / "rows.jsonl", dataset={"samples": len(rows)})
    assert artifact(run_here(job), "manifest.json")["samples"] == len(rows)
