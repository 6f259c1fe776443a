"""The verify stage on vLLM's own kernels, for a MoE with its MTP draft."""

import json
from functools import cache

import pytest
import torch

from quantcal_worker.common.errors import StageError
from quantcal_worker.engine import environment
from quantcal_worker.quantization.formats.compressed_tensors import CompressedTensors
from quantcal_worker.quantization.layout import Layout
from tests.gpu.settings import ENGINE
from tests.gpu.sources import write_wide_hy3
from tests.support.jobs import report_in, run_here, write_job
from tests.support.rows import write_token_rows

FP8 = {"scheme": "fp8-static", "kvCache": {}}


@pytest.fixture(scope="module")
def verified(tmp_path_factory):
    """Jobs share an output, and with it the calibration and what the source predicts."""
    folder = tmp_path_factory.mktemp("job")
    source = write_wide_hy3(folder / "source")
    rows = write_token_rows(folder / "rows.jsonl", [128] * 48)

    @cache
    def run(settings):
        quantization, verification = json.loads(settings)
        job = write_job(
            folder,
            source,
            rows,
            dataset={"samples": 32},
            engine=ENGINE | {"maxBatchedTokens": 512},
            calibration={"collect": "all", "kvCache": {"granularity": "per-head"}},
            quantization=quantization,
            verification={"dataset": {"samples": 16}} | verification,
            output={"overwrite": True, "keepWork": True},
        )
        report = report_in(run_here(job))
        print(quantization, report["kl"], report["draft"]["kl"], report["method"]["emulated"])
        return report

    return lambda quantization, **verification: run(json.dumps([quantization, verification]))


def test_every_scale_is_read_back_the_drafts_too(verified):
    report = verified(FP8, maxKl=0.02)
    # Each layer has two attention inputs and two caches. A MoE has shared and routed experts.
    assert report["method"]["scalesRead"] == (4 + 2) + 2 * (4 + 2 + 2)
    assert (report["passed"], report["method"]["emulated"]) == (True, None)
    assert 0 < report["draft"]["kl"] < 0.04


@pytest.mark.parametrize("ignore", [[], ["layers.1"]], ids=["whole", "some experts in 16 bits"])
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "mxfp8"])
def test_microscaled_inputs_are_rounded_on_any_gpu(verified, monkeypatch, scheme, ignore):
    """The dequantizing emulation rounds them with none of vLLM's quantized kernels."""
    quantization, limits = {"scheme": scheme, "ignore": ignore}, {"maxPerplexityIncrease": 1}
    real = verified(quantization, **limits)
    assert real["served"]
    assert "rounded the inputs" in real["method"]["inputRounding"]
    monkeypatch.setattr(CompressedTensors, "unknown_to_vllm", lambda *_: "this format")
    emulated = verified(quantization, **limits, allowEmulation=True)
    assert not emulated["served"]
    assert real["kl"] == pytest.approx(emulated["kl"], rel=0.15)


def test_triton_reads_an_fp8_cache_as_it_must_on_an_l4_with_no_toolkit(verified):
    per_tensor = {"kGranularity": "per-tensor", "vGranularity": "per-tensor"}
    arguments = {"attention_backend": "TRITON_ATTN"}
    report = verified(FP8 | {"kvCache": per_tensor}, maxKl=0.02, args=arguments)
    assert (report["passed"], report["served"]) == (True, True)


def test_a_stopped_engine_leaves_the_gpu_to_the_next(verified):
    verified(FP8, maxKl=0.02)
    before = torch.cuda.memory_allocated()
    verified(FP8 | {"ignore": ["layers.0"]})
    assert torch.cuda.memory_allocated() - before < 2**21


def test_a_drafts_kv_scale_that_is_not_loaded_fails(verified, monkeypatch):
    right = Layout.kv_scales

    def misnamed(layout, scales):
        names = (
            n.replace("2.self_attn.v_scale", "2.self_attn.v_zero_point")
            for n in right(layout, scales)
        )
        return dict(zip(names, right(layout, scales).values(), strict=True))

    monkeypatch.setattr(Layout, "kv_scales", misnamed)
    with pytest.raises(
        StageError, match=r"layers\.2\.self_attn\.attn\.v_cache: it holds 1"
    ) as caught:
        verified(FP8 | {"errorFeedback": False})
    assert caught.value.cause == "ScaleNotLoaded"


@pytest.mark.parametrize(
    ("served", "form"),
    [
        (FP8 | {"errorFeedback": False, "clipping": False}, "angelslim"),
        ({"scheme": "int8-static"}, "ascend"),
    ],
)
def test_the_loaders_formula_finds_what_the_real_kernels_do(verified, served, form):
    real, emulated = verified(served), verified(served | {"format": form})
    assert real["method"]["emulated"] is None is not emulated["method"]["emulated"]
    assert emulated["kl"] == pytest.approx(real["kl"], rel=0.25)


@pytest.mark.parametrize(
    ("quantization", "most", "arguments"),
    [
        (
            FP8
            | {
                "format": "fp8",
                "kvCache": {"kGranularity": "per-tensor", "vGranularity": "per-tensor"},
            },
            0.02,
            {},
        ),
        ({"scheme": "fp8-block"}, 0.02, {}),
        ({"scheme": "w4a8", "format": "slimquant"}, 0.06, {}),
        # Marlin, the default, needs a driver as new as the wheel's CUDA.
        ({"scheme": "w4a16"}, 0.06, {"moe_backend": "triton"}),
    ],
    ids=["fp8", "fp8-block", "slimquant", "w4a16"],
)
def test_each_other_scheme_passes_within_its_limit(verified, quantization, most, arguments):
    report = verified(quantization, maxKl=most, args=arguments)
    assert report["passed"]
    assert report["served"] == (quantization.get("format") != "slimquant")


def marlin_runs():
    """Its repacking kernel is PTX, which a driver older than the wheel's CUDA cannot compile."""
    environment.configure("cuda")
    from vllm._custom_ops import gptq_marlin_repack

    try:
        gptq_marlin_repack(torch.zeros(16, 64, dtype=torch.int32, device="cuda"), 128, 64, 4)
        torch.ones(1, device="cuda").item()  # The next launch reports the error.
    except RuntimeError as error:
        if "PTX" not in str(error):
            raise
        return False
    return True


def test_what_needs_marlin_is_served_or_else_published_only_if_emulation_is_allowed(verified):
    quantization, runs = {"scheme": "w4a16", "groupSize": 32}, marlin_runs()
    if not runs:
        with pytest.raises(StageError, match="allowEmulation") as caught:
            verified(quantization)
        assert caught.value.cause == "NotServable"
    report = verified(quantization, maxKl=0.06, allowEmulation=True)
    assert (report["passed"], report["served"]) == (True, runs)
