"""The statistics as transformers sees them. None of the worker's code is used here."""

import json
import re
import sys
from collections import defaultdict

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import rms_norm
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig
from transformers.masking_utils import eager_mask

from tests.support.jobs import artifact

# transformers' name for a linear module, and vLLM's for the one that takes the same input.
LEAVES = {
    "q_proj": "qkv_proj",
    "q_a_proj": "fused_qkv_a_proj",
    "gate_proj": "gate_up_proj",
    "in_proj_qkv": "in_proj_qkvz",
    "in_proj_b": "in_proj_ba",
}
FOLDED_INTO_THOSE = {
    **dict.fromkeys(("k_proj", "v_proj"), "q_proj"),
    "kv_a_proj_with_mqa": "q_a_proj",
    "up_proj": "gate_proj",
    "in_proj_z": "in_proj_qkv",
    "in_proj_a": "in_proj_b",
}
SHARING_LAYERS = {f"{n}.self_attn.qkv_proj": f"{n}.self_attn.q_proj" for n in (2, 3)}
VLLMS_WRAPPER = {"model.language_model.": "language_model.model."}
RENAMED = {
    **dict.fromkeys(("mixtral", "minimax_m2"), {".mlp.": ".block_sparse_moe."}),  # noqa: RUF024
    "hy_v3": {".shared_experts.": ".shared_mlp."},
    "gpt_oss": {".self_attn.": ".attn.", ".mlp.gate": ".mlp.router"},
    "gemma4": SHARING_LAYERS,
    "gemma3n_text": {
        **SHARING_LAYERS,
        **{f"model.{m}": f"model.self_decoder.{m}" for m in ("altup_proj", "per_layer_model")},
    },
}


def load(folder, **settings):
    """Returns the model of the class that the config names, in float32."""
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    model_class = getattr(transformers, architecture)
    # On a GPU, transformers would otherwise fetch kernels from the Hub.
    plain = {"dtype": torch.float32, "use_kernels": False}
    return model_class.from_pretrained(folder, **plain | settings)


def observe(folder, samples):
    """For each artifact key, one tensor a sample: [tokens, width] or [tokens, heads, width]."""
    seen, names = defaultdict(list), {}
    config = AutoConfig.from_pretrained(folder)
    draft = _make_room_for_the_draft(folder, config)
    attention = _observed_attention(seen, names)
    model = load(folder, config=config, attn_implementation=attention).float()
    names |= {module: name for name, module in model.named_modules()}
    for module in model.get_decoder().modules():
        parent, _, leaf = names[module].rpartition(".")
        if leaf == "experts":
            _watch_experts(module, parent, model.get_submodule(parent), seen)
        elif isinstance(module, torch.nn.Linear) and not re.search(
            "indexer|lm_head", names[module]
        ):
            is_folded = hasattr(model.get_submodule(parent), FOLDED_INTO_THOSE.get(leaf, "-"))
            if not is_folded:
                _watch_linear(module, seen[f"{parent}.{LEAVES.get(leaf, leaf)}"])
    with torch.no_grad():
        for ids in samples:
            if draft:
                _feed_the_draft(folder, model, ids, seen)
            model(torch.tensor([ids]), use_cache=False)

    renamed = RENAMED.get(config.model_type, {}) | VLLMS_WRAPPER
    if draft:
        renamed |= {f"{draft}.{m}.": f"{draft}.mtp_block.{m}." for m in ("self_attn", "mlp")}
    for old, new in renamed.items():
        seen = {key.replace(old, new): pieces for key, pieces in seen.items()}
    return dict(seen)


def _watch_linear(module, pieces):
    module.register_forward_pre_hook(lambda _, inputs: pieces.append(inputs[0].flatten(0, -2)))


def _observed_attention(seen, names):
    def attention(module, query, key, value, *args, **kwargs):
        block = names[module]
        sides = {"k": key[0].transpose(0, 1), "v": value[0].transpose(0, 1)}
        if hasattr(module, "kv_b_proj"):
            rotary = sides["k"][:, 0, module.qk_nope_head_dim :]
            sides = {"k": torch.cat([seen[f"{block}.kv_b_proj"][-1], rotary], dim=1)[:, None]}
        for side, values in sides.items():
            seen[f"{block}.attn.{side}_cache"].append(values)
        own = sys.modules[type(module).__module__].eager_attention_forward
        return own(module, query, key, value, *args, **kwargs)

    AttentionInterface.register("observed", attention)
    AttentionMaskInterface.register("observed", eager_mask)
    return "observed"


def _watch_experts(module, block, parent, seen):
    def record(expert, routed, activated):
        for matmul, values in (("gate_up_proj", routed), ("down_proj", activated)):
            seen[f"{block}.experts.{expert}.{matmul}"].append(values)
            seen[f"{block}.experts.{matmul}"].append(values)

    def hook(_, inputs):
        for expert in range(module.num_experts):
            if len(inputs) == 1:  # Llama 4 gives each expert every token, times its score or zero.
                weighted = inputs[0].chunk(module.num_experts)[expert]
                routed = weighted[weighted.any(dim=1)]
            else:
                routed = inputs[0][(inputs[1] == expert).any(dim=1)]
            record(expert, routed, _activation(module, expert, routed))

    module.register_forward_pre_hook(hook)
    router = parent.gate if hasattr(parent, "gate") else parent.router
    if not any(isinstance(each, torch.nn.Linear) for each in router.modules()):
        _watch_linear(router, seen[f"{block}.gate"])


def _activation(experts, number, rows):
    if hasattr(experts, "up_proj"):
        return experts.act_fn(rows @ experts.up_proj[number].T)
    weight = experts.gate_up_proj[number]
    if hasattr(experts, "gate_up_proj_bias"):
        return experts._apply_gate(rows @ weight + experts.gate_up_proj_bias[number])
    gate, up = (rows @ (weight if len(weight) == rows.shape[1] else weight.T)).chunk(2, dim=-1)
    return experts.act_fn(gate) * up


def _make_room_for_the_draft(folder, config):
    """transformers has no MTP, but it loads that layer's decoder block as one more layer."""
    has_draft = json.loads((folder / "config.json").read_text()).get("num_nextn_predict_layers")
    if not has_draft or config.model_type == "nemotron_h":
        return None
    config.num_hidden_layers += 1
    if hasattr(config, "mlp_layer_types"):
        config.mlp_layer_types = [*config.mlp_layer_types, "sparse"]
    return f"layers.{config.num_hidden_layers - 1}"


def _feed_the_draft(folder, model, ids, seen):
    """By hand: the draft takes each final hidden state with the embedding of the next token."""
    layer = f"model.layers.{len(model.model.layers) - 1}"
    stored = load_file(folder / "model.safetensors")
    enorm, hnorm, eh_proj = (
        stored[f"{layer}.{n}.weight"].float() for n in ("enorm", "hnorm", "eh_proj")
    )

    def replace_input(_, inputs):
        handle.remove()
        hidden = model.model.norm(inputs[0][0])
        predicted = model.lm_head(hidden[-1]).argmax()
        embedded = model.model.embed_tokens(torch.tensor([*ids[1:], predicted]))
        embedded[0] = 0
        normed = [
            rms_norm(x, w.shape, w, model.config.rms_norm_eps)
            for x, w in ((embedded, enorm), (hidden, hnorm))
        ]
        seen[f"{layer}.eh_proj"].append(torch.cat(normed, dim=1))
        return (torch.cat(normed, dim=1)[None] @ eh_proj.T, *inputs[1:])

    handle = model.model.layers[-1].register_forward_pre_hook(replace_input)


def ranges(seen, per_head=False):
    expected = {}
    for key, pieces in seen.items():
        values = torch.cat(pieces)
        over = (0, 2) if per_head and values.ndim == 3 else tuple(range(values.ndim))
        expected[key] = {"min": values.amin(over).tolist(), "max": values.amax(over).tolist()}
    return expected


def token_counts(seen):
    return {key: sum(map(len, pieces)) for key, pieces in seen.items()}


def stored_ranges(output):
    """From all four files, after checking that each key is in the file where it belongs."""
    found = {}
    for file in (output / "calibration").glob("*_stats.json"):
        for key, bounds in artifact(output, file.name).items():
            assert file.name.startswith("mtp_") == bool(re.search(r"mtp(_block)?\.|eh_proj", key))
            assert ("moe_expert" in file.name) == (".experts." in key)
            found[key] = bounds
    return found


def stored_counts(output):
    counts = artifact(output, "manifest.json")["tokenCounts"]
    return {name.removeprefix("mtp/"): count for name, count in counts.items()}


def assert_ranges_agree(actual, expected, tolerance):
    assert sorted(actual) == sorted(expected)
    for key, bounds in expected.items():
        for end in ("min", "max"):
            assert actual[key][end] == pytest.approx(bounds[end], rel=tolerance), (key, end)
