"""Names alone are judged, so these models have no values."""

from types import SimpleNamespace

import pytest

from quantcal_api.spec import Model, Storage
from quantcal_worker.model.checks.completeness import why_incomplete
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.source import SourceModel
from quantcal_worker.planning.stats_match import find_mismatch
from quantcal_worker.storage.safetensors import StoredTensor
from tests.support.families import COMMON_CONFIG, FAMILIES


def lacking(config, tensors, indexed):
    return why_incomplete(config, tensors, config.family.unstack(tensors), indexed)


def published(family, **settings):
    config = COMMON_CONFIG | settings
    shapes = dict.fromkeys(("model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"), ())
    norms = dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), ())
    for number, layer in enumerate(FAMILIES[family](config)):
        shapes |= {f"model.layers.{number}.{n}": shape for n, shape in (layer | norms).items()}
    tensors = {name: StoredTensor("f", "BF16", shape, 0, 64) for name, shape in shapes.items()}
    return ModelConfig(config), tensors


def without(tensors, *parts):
    return {name: t for name, t in tensors.items() if not any(part in name for part in parts)}


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe", "mixtral"])
def test_any_one_missing_tensor_is_found_by_name(family):
    config, tensors = published(family)
    assert lacking(config, tensors, tensors) is None
    for name in tensors:
        assert f"lacks {name}:" in lacking(config, without(tensors, name), ())


@pytest.mark.parametrize(
    ("family", "lost", "words"),
    [
        ("llama", "layers.1.", "lacks layer 1 of the 2 that its config states"),
        ("llama", "up_proj", "lacks model.layers.0.mlp.up_proj.weight and 1 more"),
        ("qwen3_moe", "experts.3.", "layers.0.mlp.experts.3.down_proj.weight and 5 more"),
        ("qwen3_moe", "1.mlp.experts.", "layers.1.mlp.experts.0.down_proj.weight and 11 more"),
        ("granite_moe", "1.block_sparse_moe.output", "1.block_sparse_moe.experts.0.down_proj"),
        ("hy3", "1.mlp.shared_mlp.down", "layers.1.mlp.shared_mlp.down_proj.weight"),
        ("deepseek_v3", "0.self_attn.kv_b", "layers.0.self_attn.kv_b_proj.weight"),
    ],
)
def test_what_siblings_or_the_config_call_for_is_missed(family, lost, words):
    config, tensors = published(family)
    assert words in lacking(config, without(tensors, lost), ())


@pytest.mark.parametrize(
    ("family", "settings", "absent"),
    [
        ("llama", {"tie_word_embeddings": True}, ["lm_head"]),
        ("deepseek_v3", {}, ["layers.2."]),
        ("deepseek_v3", {}, ["shared_head.head", "2.embed_tokens"]),
        ("qwen3", {"num_kv_shared_layers": 1}, ["1.self_attn.k_", "1.self_attn.v_"]),
    ],
)
def test_what_no_engine_needs_may_be_absent_even_if_the_index_lists_it(family, settings, absent):
    config, tensors = published(family, **settings)
    assert lacking(config, without(tensors, *absent), tensors) is None


def test_what_only_some_layers_store_is_not_asked_of_the_others():
    config, tensors = published("llama")
    for part in ("rotary_emb.inv_freq", "k_proj.k_scale", "q_proj.weight_scale_inv"):
        tensors[f"model.layers.0.self_attn.{part}"] = tensors["model.norm.weight"]
    assert lacking(config, tensors, ()) is None


def test_latent_attention_may_have_a_plain_query_and_no_keys_or_values():
    config, tensors = published("deepseek_v3")
    plain = {n.replace("q_b_proj", "q_proj"): t for n, t in without(tensors, "q_a_").items()}
    assert lacking(config, plain, ()) is None


def test_stacked_experts_are_counted_as_they_will_be_written():
    config, tensors = published("granite_moe")
    source = SimpleNamespace(config=config, unstacked=config.family.unstack(tensors))
    key = "model.layers.{}.block_sparse_moe.experts.{}.down_proj"
    amax = {key.format(layer, n): 1.0 for layer in range(2) for n in range(4)}
    assert find_mismatch(amax, source) is None
    assert "and the model has 4" in find_mismatch(amax | {key.format(1, 4): 1.0}, source)


def test_names_without_their_prefix_are_refused_with_an_example():
    config, tensors = published("qwen3")
    bare = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    assert "named like layers.0.input_layernorm.weight" in lacking(config, bare, ())


def test_another_family_is_judged_only_by_its_index():
    config, tensors = published("qwen3")
    config.document.update(model_type="other")
    partial = without(tensors, "1.mlp.up_proj")
    assert lacking(config, partial, ()) is None
    assert "no file that holds model.layers.1.mlp.up_proj" in lacking(config, partial, tensors)


@pytest.mark.parametrize(
    ("family", "lost"),
    [
        ("qwen3_5", "model.language_model.layers.0.linear_attn.out_proj.weight"),
        ("qwen3_5", "model.language_model.layers.1.self_attn.v_proj.weight"),
        ("gemma3", "language_model.model.norm.weight"),
        ("gemma4_edge", "model.language_model.layers.2.self_attn.q_proj.weight"),
        ("nemotron_h", "backbone.layers.3.mixer.experts.2.up_proj.weight"),
        ("llama4", "language_model.lm_head.weight"),
    ],
)
def test_a_tensor_that_a_wrapped_or_hybrid_decoder_lacks_is_named(modern_model, family, lost):
    source = SourceModel(Model(uri=str(modern_model(family))), Storage())
    rest = {name: tensor for name, tensor in source.tensors.items() if name != lost}
    assert lost.split("model.")[-1].removeprefix("backbone.") in lacking(source.config, rest, ())
