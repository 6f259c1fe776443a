"""Smoothing must leave the unquantized model as it was. transformers is the judge."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from quantcal_api.spec import Model, Quantization, Storage
from quantcal_worker.checkpoint.smoothing_scales import SmoothingScales
from quantcal_worker.model.families import FAMILIES
from quantcal_worker.model.source import SourceModel
from quantcal_worker.model.weights import WeightReader
from quantcal_worker.plan.types import CollectedStats
from quantcal_worker.quantization.build import build_plan
from tests.support import reference
from tests.support.families import EXPERTS
from tests.support.models import configure, stack_experts, write_tiny_model
from tests.support.modern import MODERN, transpose_stacks
from tests.support.processors import SPECIAL_IDS
from tests.support.rows import token_rows
from tests.support.written import relative_error

# By model type: the tiny family, its settings, and the down_proj modules of each layer.
MODELS = {
    "deepseek_v3": ("deepseek_v3", {}, [1, EXPERTS + 1, EXPERTS + 1]),
    "granitemoe": ("granite_moe", {}, [EXPERTS] * 2),
    "hy_v3": ("hy3", {}, [1, EXPERTS + 1, EXPERTS + 1]),
    "llama": ("llama", {"mlp_bias": True}, [1, 1]),
    "mixtral": ("mixtral", {}, [EXPERTS] * 2),
    "qwen2": ("qwen2", {}, [1, 1]),
    "qwen3": ("qwen3", {}, [1, 1]),
    "qwen3_moe": ("qwen3_moe", {}, [EXPERTS] * 2),
}


def mappings_of(model, **settings):
    source = SourceModel(Model(uri=str(model)), Storage())
    quantization = Quantization(scheme="int8-dynamic", **settings)
    plan = build_plan(quantization, source, CollectedStats("none", mtp=True))
    return WeightReader.of(source), plan


def logits(model, tensors, layers):
    """An MTP layer's decoder block runs as one more layer."""
    from transformers import AutoModelForCausalLM

    config = json.loads((model / "config.json").read_text()) | {"num_hidden_layers": layers}
    if config["model_type"] == "hy_v3":
        config["mlp_layer_types"] = ["dense", "sparse", "sparse"]
    (model / "config.json").write_text(json.dumps(config))
    (model / "model.safetensors").unlink()
    stored = dict(tensors)
    if config["model_type"] == "granitemoe":
        stack_experts(stored, "input_linear.weight", "output_linear.weight")
    save_file(stored, model / "model.safetensors", {"format": "pt"})
    loaded, report = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    with torch.no_grad():
        return loaded(torch.tensor(token_rows([32]))).logits


def fold_random_factors(weights, plan, exact):
    factors, generator = SmoothingScales(), torch.Generator().manual_seed(0)
    for mapping in plan.smoothing:
        reader = plan.members_of(mapping.balance_layers)[0]
        chosen = torch.randn(exact[f"{reader}.weight"].shape[1], generator=generator).exp()
        factors.add(mapping, chosen, plan, weights)
    folded = {name: factors.folded(name, values) for name, values in exact.items()}
    for mapping in plan.smoothing:
        name = f"{mapping.smooth_layer}.weight"
        assert relative_error(folded[name], exact[name]) > 0.3
    return folded


def test_every_family_with_rules_is_tested_here():
    def rules(model_type):
        return repr(FAMILIES[model_type].smoothing_rules({}))

    classes = {recipe.architecture for recipe in MODERN.values()}
    tested = {*MODELS, *(name for name in FAMILIES if FAMILIES[name].architecture in classes)}
    assert set(map(rules, FAMILIES)) <= {"None", *map(rules, tested)}


@pytest.mark.parametrize("family", [name for name in MODERN if "fp" not in name])
def test_folding_leaves_a_modern_familys_logits_unchanged(tmp_path, modern_model, family):
    weights, plan = mappings_of(modern_model(family))
    assert not [note for note in plan.notes if "smooth" in note]
    # Only an attention's or a mixer's output, and what no norm feeds, has no place to fold into.
    smoothed = {name for mapping in plan.smoothing for name in mapping.balance_layers}
    others = r"(o|out|q_b|fc2_latent)_proj$|per_layer" + "|gate_up_proj" * ("latent" in family)
    assert not [name for name in plan.modules.keys() - smoothed if not re.search(others, name)]

    exact = {name: weights.load(name).float().clone() for name in weights.tensors}
    folded = fold_random_factors(weights, plan, exact)
    if family in ("gemma4_moe", "llama4", "qwen3_vl_moe"):  # transformers reads only stacks.
        stack_experts(folded, "experts.gate_up_proj", "experts.down_proj")
    if family == "llama4":
        transpose_stacks(folded)
    shutil.copy(modern_model(family) / "config.json", tmp_path)
    save_file(folded, tmp_path / "model.safetensors", {"format": "pt"})
    with torch.no_grad():
        ids = torch.tensor(token_rows([32])).clamp(min=SPECIAL_IDS)
        after, before = (reference.load(m)(ids).logits for m in (tmp_path, modern_model(family)))
    assert relative_error(after, before) < 1e-4


@pytest.mark.parametrize("model_type", MODELS)
def test_folding_any_factors_leaves_the_logits_unchanged(tmp_path, model_type):
    family, settings, down_projections = MODELS[model_type]
    weights, plan = mappings_of(write_tiny_model(tmp_path, family, **settings))
    found = plan.smoothing
    assert len(found) == sum(2 + count for count in down_projections)
    exact = {name: weights.load(name).float().clone() for name in weights.tensors}

    folded = fold_random_factors(weights, plan, exact)
    layers = len(down_projections)
    assert relative_error(logits(tmp_path, folded, layers), logits(tmp_path, exact, layers)) < 1e-5


def test_an_unknown_family_is_not_smoothed(model):
    configure(model, model_type="olmo2")
    assert mappings_of(model)[1].smoothing == []


def test_the_norms_of_a_layer_with_an_unknown_linear_are_not_smoothed(tmp_path):
    extra = {"model.layers.0.self_attn.g_proj.weight": torch.ones(128, 128)}
    _, plan = mappings_of(write_tiny_model(tmp_path, "qwen3", edit=lambda each: each.update(extra)))
    found = plan.smoothing
    assert {mapping.smooth_layer for mapping in found if mapping.smooth_layer.endswith("norm")} == {
        "model.layers.1.input_layernorm",
        "model.layers.1.post_attention_layernorm",
    }


@pytest.mark.parametrize(
    ("rule", "lost"),
    [
        ("self_attn", ["input_layernorm"]),
        ("shared_mlp", ["post_attention_layernorm", "mlp.shared_mlp.up_proj"]),
        ("shared_mlp.gate_up_proj", ["post_attention_layernorm", "mlp.shared_mlp.up_proj"]),
        ("shared_mlp.down_proj", ["mlp.shared_mlp.up_proj"]),
    ],
)
def test_an_ignored_module_takes_part_in_no_fold(tmp_path, rule, lost):
    model = write_tiny_model(tmp_path, "hy3")
    before, after = (
        {
            mapping.smooth_layer
            for mapping in mappings_of(model, ignore=rules)[1].smoothing
            if ".layers.1." in mapping.smooth_layer
        }
        for rules in ([], [rule])
    )
    assert before - after == {f"model.layers.1.{name}" for name in lost}
