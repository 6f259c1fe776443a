"""Smoothing must leave the unquantized model as it was. transformers is the judge."""

import json

import pytest
import torch
from safetensors.torch import save_file

from quantcal_api.spec import Model, Quantization, Storage
from quantcal_worker.checkpoint import folds
from quantcal_worker.checkpoint.factors import Factors
from quantcal_worker.checkpoint.inventory import Inventory
from quantcal_worker.checkpoint.selection import select
from quantcal_worker.source.families import FAMILIES
from quantcal_worker.source.model import SourceModel
from tests.support.families import EXPERTS
from tests.support.models import stack_experts, write_tiny_model
from tests.support.rows import token_rows
from tests.unit.worker.checkpoint.written import relative_error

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


def folds_of(model, model_type=None, **settings):
    source = SourceModel(Model(uri=str(model)), Storage())
    inventory = Inventory.of(source)
    selection = select(inventory.tensors, Quantization(scheme="int8-dynamic", **settings), ())
    found = folds.find_folds(model_type or source.config.model_type, inventory.tensors, selection)
    return inventory, found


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


@pytest.mark.parametrize("model_type", [name for name in FAMILIES if FAMILIES[name].smoothable])
def test_folding_any_factors_leaves_the_logits_unchanged(tmp_path, model_type):
    family, settings, down_projections = MODELS[model_type]
    inventory, found = folds_of(write_tiny_model(tmp_path, family, **settings))
    assert len(found) == sum(2 + count for count in down_projections)
    exact = {name: inventory.load(name).float().clone() for name in inventory.tensors}

    factors, generator = Factors(), torch.Generator().manual_seed(0)
    for fold in found:
        chosen = torch.randn(len(exact[f"{fold.producer}.weight"]), generator=generator).exp()
        factors.outputs[fold.producer] = chosen
        factors.inputs.update(dict.fromkeys((*fold.modules, *fold.routers), chosen))
    folded = {name: factors.folded(name, values) for name, values in exact.items()}
    for fold in found:
        name = f"{fold.producer}.weight"
        assert relative_error(folded[name], exact[name]) > 0.5

    layers = len(down_projections)
    assert relative_error(logits(tmp_path, folded, layers), logits(tmp_path, exact, layers)) < 1e-5


def test_an_unknown_family_is_not_smoothed(model):
    assert folds_of(model, "gemma3_text")[1] == []


def test_the_norms_of_a_layer_with_an_unknown_linear_are_not_smoothed(tmp_path):
    extra = {"model.layers.0.self_attn.g_proj.weight": torch.ones(128, 128)}
    _, found = folds_of(write_tiny_model(tmp_path, "qwen3", edit=lambda each: each.update(extra)))
    assert {fold.producer for fold in found if fold.producer.endswith("norm")} == {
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
            fold.producer
            for fold in folds_of(model, ignore=rules)[1]
            if ".layers.1." in fold.producer
        }
        for rules in ([], [rule])
    )
    assert before - after == {f"model.layers.1.{name}" for name in lost}
