"""vLLM's own kernels serve each scheme, for a MoE with its MTP draft."""

from functools import cache

import pytest
import torch

from tests.gpu.settings import ENGINE
from tests.gpu.sources import as_block_fp8, write_wide_hy3
from tests.gpu.streams import late_repacking
from tests.support import serving
from tests.support.jobs import run_here, write_job
from tests.support.models import write_tiny_model
from tests.support.rows import token_rows, write_token_rows
from tests.support.written import MICROSCALED

CALIBRATION_LENGTHS = [128] * 32
SAMPLES = token_rows([64] * 8, seed=1)
FP8, INT8, PACKED = torch.float8_e4m3fn, torch.int8, torch.int32
FP8_CACHE = {"kv_cache_dtype": "fp8"}
# Marlin, the default, needs a driver as new as the wheel's CUDA.
WITHOUT_MARLIN = {"moe_backend": "triton"}
SOURCES = {
    "hy3": write_wide_hy3,
    "deepseek_v3": lambda folder: write_tiny_model(folder, "deepseek_v3"),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return cache(lambda family: SOURCES[family](tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="module")
def exact(original):
    @cache
    def predict(family):
        with serving.serve(original(family), "cuda", **serving.WITH_DRAFT) as llm:
            return serving.predictions(llm, SAMPLES)

    return predict


@pytest.fixture(scope="module")
def quantize(tmp_path_factory):
    """Each source is calibrated once."""
    rows = write_token_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", CALIBRATION_LENGTHS)
    engine = ENGINE | {"maxBatchedTokens": 512}
    common = {"engine": engine, "dataset": {"samples": len(CALIBRATION_LENGTHS)}}

    def run(source, **sections):
        folder = tmp_path_factory.mktemp("job")
        return run_here(write_job(folder, source, rows, **common, **sections))

    statistics = cache(lambda source: run(source, calibration={"collect": "all"}) / "calibration")

    def write(source, quantization):
        reuse = {"from": str(statistics(source))}
        return run(source, calibration=reuse, quantization=quantization) / "model"

    return write


def assert_served(folder, exact, held_in, bound, arguments, only=""):
    with late_repacking(), serving.serve(folder, "cuda", **serving.WITH_DRAFT, **arguments) as llm:
        types, scales = serving.weight_types(llm), serving.loaded_scales(llm)
        right = serving.mean_divergences(exact, serving.predictions(llm, SAMPLES))
        double_the_experts_scales(llm)
        wrong = serving.mean_divergences(exact, serving.predictions(llm, SAMPLES))
    print(f"KL {right}, and with wrong scales {wrong}")

    assert "model.layers.2.mlp.experts.routed_experts" in types
    for name, dtype in types.items():
        quantized = only in name and not name.endswith(("eh_proj", "kv_b_proj"))
        assert dtype in (held_in if quantized else [torch.bfloat16]), name
    assert serving.written_scales(folder).items() <= scales.items()
    assert right["model"] < bound < wrong["model"]
    # The draft's errors come on top of those in the states that it is given.
    assert right["draft"] < 2 * bound < wrong["draft"]


def double_the_experts_scales(llm):
    """Of one matmul, to show that the bound would catch it."""
    for model in serving.engine_models(llm).values():
        for name, parameter in model.named_parameters():
            if ".w2_weight_" in name and "scale" in name and parameter.dtype.itemsize > 1:
                parameter.data.mul_(2)


def case(scheme, form, held_in, bound, arguments=None, **settings):
    quantization = {"scheme": scheme, "format": form} | settings
    name = "-".join([scheme, form, *map(str, filter(None, settings.values()))])
    return pytest.param(quantization, held_in, bound, arguments or {}, id=name)


@pytest.mark.parametrize(
    ("quantization", "held_in", "bound", "arguments"),
    [
        case("fp8-static", "compressed-tensors", [FP8], 0.02, kvCache={}),
        case("fp8-static", "fp8", [FP8], 0.02, FP8_CACHE, kvCache={}),
        case("fp8-static", "angelslim", [FP8], 0.02, FP8_CACHE, kvCache={}),
        case("fp8-dynamic", "compressed-tensors", [FP8], 0.02),
        case("fp8-dynamic", "fp8", [FP8], 0.02),
        case("fp8-block", "compressed-tensors", [FP8], 0.02),
        case("fp8-block", "fp8", [FP8], 0.02),
        case("int8-dynamic", "compressed-tensors", [INT8], 0.008),
        case("int8-static", "compressed-tensors", [INT8], 0.008),
        case("w8a16", "compressed-tensors", [PACKED, torch.uint8], 0.008, WITHOUT_MARLIN),
        case("w4a16", "compressed-tensors", [PACKED, torch.uint8], 0.06, WITHOUT_MARLIN),
    ],
)
def test_hy3_and_its_draft_are_served(
    original, quantize, exact, quantization, held_in, bound, arguments
):
    assert_served(quantize(original("hy3"), quantization), exact("hy3"), held_in, bound, arguments)


@pytest.mark.parametrize(("scheme", "form"), [*MICROSCALED, ("fp8-static", "modelopt")])
def test_the_default_kernels_serve_microscaling_and_modelopt(
    original, quantize, exact, scheme, form
):
    """Only Blackwell's round the inputs. test_verification.py measures with those rounded."""
    folder = quantize(original("hy3"), {"scheme": scheme, "format": form})
    # vLLM cannot load Hy3's draft from ModelOpt's format.
    draft = {} if form == "modelopt" else serving.WITH_DRAFT
    # As a server does by default. Weight-only NVFP4 has input scales that nothing fills.
    with serving.serve(folder, "cuda", model_loader_extra_config={}, **draft) as llm:
        served = serving.predictions(llm, SAMPLES)
        types = serving.weight_types(llm)
    assert types["model.layers.1.mlp.experts.routed_experts"] != torch.bfloat16
    found = serving.mean_divergences({name: exact("hy3")[name] for name in served}, served)
    print(f"KL {found}")
    bound = 0.02 if "fp8" in scheme else 0.2
    assert 0 < found["model"] < bound
    assert found.get("draft", 0) < 2 * bound


def test_routed_experts_alone_are_served_in_groups_of_32(original, quantize, exact):
    quantization = {"scheme": "w4a16", "modules": "routed-experts", "groupSize": 32}
    folder = quantize(original("hy3"), quantization)
    assert_served(folder, exact("hy3"), [torch.uint8], 0.02, WITHOUT_MARLIN, only="routed_experts")


def test_a_block_fp8_source_is_served_in_another_scheme(tmp_path, original, quantize, exact):
    source = as_block_fp8(original("hy3"), tmp_path / "fp8")
    assert_served(quantize(source, {"scheme": "int8-dynamic"}), exact("hy3"), [INT8], 0.02, {})


def test_deepseek_and_its_draft_are_served(original, quantize, exact):
    folder = quantize(original("deepseek_v3"), {"scheme": "fp8-dynamic"})
    assert_served(folder, exact("deepseek_v3"), [FP8], 0.02, {})
