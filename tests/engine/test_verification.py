"""Runs the verify stage with real engines. The checks that need none are in the quick tier."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.divergence import log_probabilities, mean_kl, perplexity
from quantcal_worker.common.errors import StageError
from quantcal_worker.engine.input_rounding import choose_rounding
from quantcal_worker.quantization.formats.base import InputScale
from quantcal_worker.quantization.formats.compressed_tensors import CompressedTensors
from quantcal_worker.quantization.formats.modelopt import ModelOpt
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.stages.quantize import quantize
from quantcal_worker.stages.verify import verify
from tests.engine.comparing import assert_same_figures
from tests.support import breaking
from tests.support.decoding import decode
from tests.support.jobs import load_spec, report_in, run_here, run_on_ray, write_job
from tests.support.models import write_tiny_model
from tests.support.rows import token_rows, write_token_rows

HELD_OUT = [150, 90]
FP8 = {"scheme": "fp8-static", "kvCache": {}}
PER_TENSOR = {"kvCache": {"kGranularity": "per-tensor", "vGranularity": "per-tensor"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The jobs share one output, so that each source is loaded only once."""
    folder = tmp_path_factory.mktemp("verified")
    write_token_rows(folder / "held-out.jsonl", HELD_OUT, seed=5)
    return folder


@pytest.fixture(scope="module")
def quantized(folder, output, model, rows):
    def run(family, quantization, **verification):
        """Returns the job file, once every stage before verify has run."""
        shutil.rmtree(folder / "out/model", ignore_errors=True)
        job = write_job(
            folder,
            model(family),
            rows,
            calibration={"from": str(output(family, "per-head") / "calibration")},
            quantization=quantization,
            verification={"dataset": {"uri": "held-out.jsonl"}, "maxKl": 0.03} | verification,
            output={"overwrite": True, "keepWork": True},
        )
        prepare(spec := load_spec(job))
        quantize(spec)
        assert not (folder / "out/model/config.json").exists()
        return job

    return run


@pytest.fixture(scope="module")
def verified(folder, quantized):
    def run(family, quantization, edit=None, **verification):
        """Returns the report, and the error if there was one."""
        spec = load_spec(quantized(family, quantization, **verification))
        if edit:
            breaking.edit_tensors(folder / "out/model", edit)
        error = None
        try:
            verify(spec)
        except StageError as caught:
            error = caught
        report = report_in(folder / "out")
        assert report["passed"] == (folder / "out/model/config.json").exists() == (error is None)
        return report, error

    return run


@pytest.fixture(scope="module")
def sound(verified):
    serving = {"requests": 3, "concurrency": 2, "inputLength": 20, "outputLength": 4}
    return verified("qwen3", FP8, serving=serving)


def test_a_sound_checkpoint_is_measured_timed_and_published(sound):
    report, error = sound
    assert error is None
    assert 0.001 < report["kl"] < 0.03
    method = report["method"]
    assert (method["emulated"], method["fp8Cache"], report["served"]) == (None, True, True)
    assert (method["scalesRead"], method["tokens"]) == (2 * (4 + 2), sum(HELD_OUT))
    for speed in (report["serving"]["source"], report["serving"]["checkpoint"]):
        first, later = speed["timeToFirstToken"], speed["timePerOutputToken"]
        assert 0 < first["median"] <= first["p95"] <= first["p99"]
        assert speed["outputTokensPerSecond"] == pytest.approx(4 * speed["requestsPerSecond"])
        # A request lasts no longer than its batch, of which there are two.
        assert 0 < first["mean"] + 3 * later["mean"] < 3000 / speed["requestsPerSecond"]


def test_a_weight_scale_ten_times_too_large_fails_the_gate_and_is_pointed_at(verified, folder):
    edit = breaking.times_ten("model.layers.1.mlp.down_proj.weight_scale")
    report, error = verified("qwen3", FP8, edit)
    assert (error.cause, error.cause.exit_code) == ("KlTooHigh", 3)
    assert f"{report['kl']:.4g}, above verification.maxKl of 0.03" in error.message
    assert max(report["losses"], key=lambda block: block["share"])["name"] == "model.layers.1.mlp"
    assert list((folder / "out/model").glob("*.safetensors"))


def test_kv_scales_written_under_a_name_that_vllm_drops_are_noticed(verified, monkeypatch):
    monkeypatch.setattr(CompressedTensors, "KV_TENSOR", "{attention}.{side}_zero_point")
    _, error = verified("qwen3", FP8, maxKl=None)
    assert (error.cause, error.cause.exit_code) == ("ScaleNotLoaded", 3), error
    assert "model.layers.0.self_attn.attn" in error.message


def figures_by_transformers(source, checkpoint):
    """Measures over the whole vocabulary, with the tests' own decoder of the checkpoint."""
    exact, served = (
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32) for _ in "12"
    )
    decoded = decode(checkpoint)
    served.load_state_dict(decoded.state)
    decoded.round_inputs_of(served)
    rows = token_rows(HELD_OUT, seed=5)
    p, q = (log_probabilities(each, rows) for each in (exact, served))
    return {
        "kl": pytest.approx(mean_kl(p, q), rel=0.05),
        "perplexity": pytest.approx(perplexity(q, rows), rel=0.01),
        "basePerplexity": pytest.approx(perplexity(p, rows), rel=1e-4),
    }


def test_a_format_that_vllm_lacks_is_emulated(verified, folder, model):
    report, _ = verified("qwen3", {"scheme": "int8-static", "format": "ascend"})
    assert report["method"]["emulated"] == "vLLM has no loader for the ascend format"
    expected = figures_by_transformers(model("qwen3"), folder / "out/model")
    assert {name: report[name] for name in expected} == expected


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_fp4_is_measured_with_its_inputs_rounded(verified, folder, model, scheme):
    report, error = verified("qwen3", {"scheme": scheme}, maxKl=None)
    assert (error, report["served"]) == (None, True)
    expected = figures_by_transformers(model("qwen3"), folder / "out/model")
    assert {name: report[name] for name in expected} == expected
    assert report["method"]["scalesRead"] == (2 * 4 if scheme == "nvfp4" else 0)
    assert report["method"]["inputRounding"].startswith("quantcal's CPU kernels rounded")
    assert "CPU kernels rounded the inputs" in (folder / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("scheme", "scales"), [("nvfp4", 3 * 2 + 2 + 2 * 4), ("nvfp4a16", 0), ("mxfp8", 0)]
)
def test_microscaled_experts_and_their_draft_are_served(verified, scheme, scales):
    report, error = verified("hy3", {"scheme": scheme} | PER_TENSOR, maxKl=None)
    assert (error, report["served"]) == (None, True)
    assert report["method"]["scalesRead"] == scales + 3 * 2
    assert 0 < report["kl"] < report["draft"]["kl"] < 0.3


@pytest.mark.parametrize("scheme", ["nvfp4", "nvfp4a16"])
def test_modelopts_experts_are_served_beside_a_layer_in_16_bits(verified, scheme):
    quantization = {"scheme": scheme, "format": "modelopt", "ignore": ["layers.0"]}
    report, error = verified("qwen3_moe", quantization, maxKl=0.1)
    assert (error, report["served"]) == (None, True)
    assert report["method"]["scalesRead"] == (4 if scheme == "nvfp4" else 0)


def test_a_modelopt_checkpoint_is_emulated_where_no_kernel_serves_it(
    verified, folder, model, monkeypatch
):
    """vLLM would find hf_quant_config.json, and take the dequantized weights for packed ones."""
    monkeypatch.setattr(ModelOpt, "unknown_to_vllm", lambda *_: "this format")
    report, error = verified("qwen3", {"scheme": "nvfp4", "format": "modelopt"}, maxKl=None)
    assert (error, report["served"]) == (None, False)
    expected = figures_by_transformers(model("qwen3"), folder / "out/model")
    assert {name: report[name] for name in expected} == expected


def test_an_nvfp4_input_scale_that_the_engine_does_not_hold_is_noticed(verified, monkeypatch):
    """The writer and the audit agree on a multiplier, which vLLM takes for a divisor."""
    stored = InputScale("input_global_scale", is_reciprocal=False)
    monkeypatch.setattr(CompressedTensors, "input_scale", lambda *_: stored)
    quantization = {"scheme": "nvfp4", "modules": "routed-experts"}
    _, error = verified("qwen3_moe", quantization, maxKl=None)
    assert error.cause == "ScaleNotLoaded", error
    assert "model.layers.0.mlp.experts" in error.message


def test_probes_round_mx_inputs_for_kernels_that_do_not(verified, monkeypatch):
    """The CPU's kernels stand in for Marlin's, once they leave their inputs as they are."""
    by_kernels, _ = verified("hy3", {"scheme": "mxfp4"}, maxKl=None)
    monkeypatch.setattr(
        "quantcal_worker.engine.cpu.microscaling._rounded", lambda _, x, *__: x.float()
    )
    monkeypatch.setattr(
        "quantcal_worker.verification.evaluator.choose_rounding",
        lambda plan, _: choose_rounding(plan, 100),
    )
    # With an argument of its own, the job cannot use a measurement that is already stored.
    by_probes, _ = verified("hy3", {"scheme": "mxfp4"}, maxKl=None, args={"seed": 1})
    assert by_probes["method"]["inputRounding"].startswith("quantcal's probes rounded")
    assert by_probes["kl"] == pytest.approx(by_kernels["kl"], rel=0.001)
    assert by_probes["draft"]["kl"] == pytest.approx(by_kernels["draft"]["kl"], rel=0.001)


def test_experts_and_a_draft_are_measured_and_a_broken_draft_fails(verified):
    report, error = verified("hy3", FP8 | {"format": "angelslim"}, maxKl=0.06)
    assert error is None
    assert report["method"]["emulated"] == "vLLM has no loader for AngelSlim's per-head KV scales"
    assert 0.001 < report["kl"] < report["draft"]["kl"] < 0.12
    assert [loss["name"].split(".", 2)[2] for loss in report["losses"]] == [
        *("0.self_attn", "0.mlp", "1.self_attn", "1.mlp")
    ]
    assert not any("not rounded" in note for note in report["notes"])

    broken, error = verified(
        "hy3", FP8, breaking.times_ten("model.layers.2.final_layernorm.weight"), maxKl=0.06
    )
    assert broken["kl"] < 0.06
    assert (broken["served"], broken["method"]["emulated"]) == (True, None)
    assert broken["kl"] == pytest.approx(report["kl"], rel=0.25)
    assert error.cause == "PerplexityTooHigh"
    assert "the MTP layer's perplexity" in error.message


@pytest.mark.usefixtures("forked_tp_workers")
def test_a_checkpoint_served_at_tp_2_has_the_figures_of_tp_1(sound, verified):
    split, error = verified("qwen3", FP8, tensorParallel=2)
    assert (error, split["method"]["tensorParallel"]) == (None, 2)
    assert_same_figures(split, sound[0])


@pytest.mark.usefixtures("forked_tp_workers")
def test_nvfp4_is_split_between_whole_groups_and_every_rank_holds_its_scales(verified):
    whole, _ = verified("qwen3_moe", {"scheme": "nvfp4"}, maxKl=None)
    split, error = verified("qwen3_moe", {"scheme": "nvfp4"}, maxKl=None, tensorParallel=2)
    assert (error, split["method"]["scalesRead"]) == (None, 2 * 4)
    assert split["kl"] == pytest.approx(whole["kl"], rel=0.05)


def test_a_checkpoint_is_verified_on_ray_and_leaves_no_copy_there(
    sound, quantized, tmp_path, monkeypatch
):
    monkeypatch.setenv("QUANTCAL_CACHE_DIR", str(tmp_path))
    # With an argument of its own, the job cannot use a measurement that is already stored.
    job = quantized("qwen3", FP8, args={"seed": 1})
    report = report_in(run_on_ray(job, "--num-cpus=1"))
    assert list((tmp_path / "checkpoints").iterdir()) == []
    assert report["passed"]
    assert_same_figures(report, sound[0])


def test_a_model_with_sliding_windows_and_shared_caches_is_verified(verified):
    report, error = verified("gemma3n", FP8, maxKl=0.1)
    assert error is None
    assert report["method"]["emulated"] is None


def test_a_draft_that_borrows_the_models_head_is_not_taken_for_incomplete(tmp_path, rows):
    borrowed = breaking.without("shared_head.head")
    source = write_tiny_model(tmp_path / "source", "deepseek_v3", edit=borrowed)
    dense = {"scheme": "fp8-dynamic", "ignore": ["experts"], "errorFeedback": False}
    sections = {"dataset": {"samples": 1}, "verification": {"dataset": {"samples": 1}}}
    out = run_here(write_job(tmp_path, source, rows, quantization=dense, **sections))
    report = report_in(out)
    assert (report["passed"], report["method"]["emulated"]) == (True, None)
    assert report["draft"]["kl"] > 0


# This model's keys and values are narrower than a block.
BLOCKS = {"scheme": "fp8-block", "ignore": ["re:.*[qkv]_proj"]}


@pytest.mark.parametrize(
    ("quantization", "most"),
    [
        ({"scheme": "w4a16"}, 0.06),
        (FP8 | PER_TENSOR | {"format": "angelslim"}, 0.03),
        (BLOCKS, 0.03),
        (FP8 | PER_TENSOR | {"format": "modelopt"}, 0.03),
    ],
    ids=["w4a16", "angelslim", "fp8-block", "modelopt"],
)
def test_other_loaders_serve_their_checkpoints_as_they_are(verified, quantization, most):
    report, error = verified("qwen3", quantization, maxKl=most)
    assert error is None
    method = report["method"]
    assert (method["emulated"], method["fp8Cache"]) == (None, "kvCache" in quantization)
