"""vLLM loads quantized experts on a CPU, and they compute what their files say."""

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import silu
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from tests.support import serving
from tests.support.decoding import decode
from tests.support.expert_kinds import EXPERTS, WIDTH, pack_as_mxfp4, write_model
from tests.support.jobs import run_here, write_job
from tests.support.models import configure
from tests.support.rows import token_rows
from tests.support.written import MICROSCALED, relative_error

LAYER = "model.layers.1.mlp.experts"
FP8 = torch.float8_e4m3fn


@pytest.fixture
def routed():
    """Returns tokens, their two experts, and the router's weights. Every expert gets a token."""
    torch.manual_seed(0)
    weights, ids = torch.rand(24, EXPERTS).topk(2)
    return torch.randn(24, WIDTH).bfloat16(), ids, weights


@pytest.fixture
def quantized(tmp_path, output, model, rows):
    def quantize(**quantization):
        calibration = {"from": str(output("qwen3_moe", "per-head") / "calibration")}
        sections = {"calibration": calibration, "quantization": quantization}
        return run_here(write_job(tmp_path, model("qwen3_moe"), rows, **sections)) / "model"

    return quantize


def run_experts(llm, tokens, ids, weights):
    experts = serving.engine_models(llm)["model"].get_submodule(LAYER).routed_experts
    with torch.inference_mode():
        return experts.forward_modular(tokens, weights, ids.int()).float()


def by_arithmetic(decoded, tokens, ids, weights, *, one_scale):
    """Like a kernel, this keeps 16 bits between steps. With `one_scale` all rows share a scale."""

    def project(name, rows):
        modules = [f"{LAYER}.{expert}.{name}" for expert in ids.flatten().tolist()]
        # Experts share the largest of their static scales.
        widest = max(modules, key=lambda module: decoded.input_scales.get(module, 0))
        quantize = decoded.quantize_input.get(widest, lambda x: x)
        rows = quantize(rows.float().view(1 if one_scale else len(rows), -1)).view(rows.shape)
        matrices = torch.stack([decoded.state[f"{module}.weight"] for module in modules])
        return (matrices @ rows[:, :, None])[:, :, 0].bfloat16()

    rows = tokens.repeat_interleave(ids.shape[1], 0)
    results = project("down_proj", silu(project("gate_proj", rows)) * project("up_proj", rows))
    return (results.unflatten(0, ids.shape) * weights[:, :, None]).sum(1)


@pytest.mark.parametrize(
    ("scheme", "form", "held_in"),
    [
        ("fp8-static", "compressed-tensors", FP8),
        ("fp8-dynamic", "compressed-tensors", FP8),
        ("fp8-block", "compressed-tensors", FP8),
        ("int8-dynamic", "compressed-tensors", torch.int8),
        ("w8a16", "compressed-tensors", torch.uint8),
        ("w4a16", "compressed-tensors", torch.uint8),
        ("fp8-static", "fp8", FP8),
        ("fp8-dynamic", "fp8", FP8),
        ("fp8-block", "fp8", FP8),
        ("fp8-static", "modelopt", FP8),
    ],
)
def test_each_scheme_is_served(quantized, model, routed, scheme, form, held_in):
    folder = quantized(scheme=scheme, format=form, ignore=["self_attn"])
    with serving.serve(folder, "cpu", max_logprobs=-1) as llm:
        assert serving.weight_types(llm)[f"{LAYER}.routed_experts"] == held_in
        assert serving.written_scales(folder).items() <= serving.loaded_scales(llm).items()
        one_scale = (scheme, form) == ("fp8-dynamic", "fp8")
        expected = by_arithmetic(decode(folder), *routed, one_scale=one_scale)
        # The bound allows for bfloat16, and not for inputs that were left unrounded.
        bound = 0.008 if "a16" in scheme else 0.003
        assert relative_error(run_experts(llm, *routed), expected) < bound
        samples = token_rows([30, 45, 60], seed=1)
        assert serving.divergences(llm, model("qwen3_moe"), samples).mean() < 0.03


def assert_kernels_follow_the_files(folder, routed):
    """Checks a linear module of the first layer, and the experts of the second."""
    decoded, name, tokens = decode(folder), "model.layers.0.self_attn.o_proj", routed[0]
    inputs = decoded.quantize_input.get(name, torch.clone)(tokens.float())
    # As a server does by default. Weight-only NVFP4 has input scales that nothing fills.
    with serving.serve(folder, "cpu", model_loader_extra_config={}) as llm:
        with torch.inference_mode():
            projected, _ = serving.engine_models(llm)["model"].get_submodule(name)(tokens)
        mixed = run_experts(llm, *routed)
    # The bounds allow for bfloat16. Unrounded inputs would give 0.03 in FP8, and 0.1 in FP4.
    assert relative_error(projected.float(), inputs @ decoded.state[f"{name}.weight"].T) < 0.003
    assert relative_error(mixed, by_arithmetic(decoded, *routed, one_scale=False)) < 0.008


@pytest.mark.parametrize(("scheme", "form"), MICROSCALED)
def test_each_microscaled_kernel_rounds_as_blackwell_does(quantized, routed, scheme, form):
    assert_kernels_follow_the_files(quantized(scheme=scheme, format=form), routed)


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize(
    ("scheme", "larger", "form"),
    [
        ("mxfp4", "mxfp8", "compressed-tensors"),
        ("nvfp4a16", "w8a16", "compressed-tensors"),
        ("nvfp4", "fp8-static", "modelopt"),
    ],
)
def test_each_scheme_of_a_mix_gets_its_own_kernel(quantized, routed, scheme, larger, form, layer):
    overrides = [{"match": f"layers.{layer}", "scheme": larger}]
    folder = quantized(scheme=scheme, format=form, overrides=overrides)
    assert_kernels_follow_the_files(folder, routed)


def to_compressed_tensors(folder, tensors):
    """vLLM loads biases beside MXFP4 weights only if the config asks for dynamic FP8 inputs."""
    parts = {"blocks": "weight_packed", "scales": "weight_scale", "bias": "bias"}
    stored = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors.keys() - stored.keys():
        layer, _, leaf = name.rpartition(".")
        matmul = "w2" if leaf.startswith("down") else "w13"
        for expert, values in enumerate(tensors[name]):
            part = parts[leaf.rpartition("_")[2]]
            stored[f"{layer}.{expert}.{matmul}_{part}"] = (
                values.flatten(1) if values.ndim == 3 else values
            ).clone()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    groups = {"type": "float", "strategy": "group", "group_size": 32, "symmetric": True}
    group = {
        "targets": [r"re:.*\.experts\..*"],
        "format": "mxfp4-pack-quantized",
        "weights": groups | {"num_bits": 4},
        "input_activations": groups | {"num_bits": 8, "dynamic": True},
    }
    method = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    configure(folder, quantization_config=method | {"config_groups": {"experts": group}})


@pytest.mark.parametrize("form", ["mxfp4", "compressed-tensors"])
def test_gpt_oss_is_served_with_its_mxfp4_experts_and_their_biases(tmp_path, routed, form):
    tensors = pack_as_mxfp4(folder := write_model(tmp_path, "gpt_oss"))
    expected = GptOssExperts(AutoConfig.from_pretrained(folder, experts_implementation="eager"))
    for matmul in ("gate_up_proj", "down_proj"):
        blocks, scales, bias = (
            tensors[f"{LAYER}.{matmul}_{part}"] for part in ("blocks", "scales", "bias")
        )
        getattr(expected, matmul).data = convert_moe_packed_tensors(blocks, scales).float()
        getattr(expected, f"{matmul}_bias").data = bias.float()
    if form == "compressed-tensors":
        to_compressed_tensors(folder, tensors)

    tokens, ids, weights = routed
    extension = "quantcal_worker.engine.extension.Extension"
    with serving.serve(folder, "cpu", worker_extension_cls=extension) as llm:
        actual = run_experts(llm, *routed)
        llm.collective_rpc("attach_hooks", args=(False, False))
        sites = llm.collective_rpc("read_unit", args=(False,))[0]()
    assert relative_error(actual, expected(tokens.float(), ids, weights).detach()) < 0.01
    assert sites
    assert not any(".experts." in site for site in sites)
