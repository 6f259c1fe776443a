"""The statistics as transformers sees them. None of the worker's code is used here."""

import json
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import rms_norm, silu
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModelForCausalLM,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tests.support.jobs import artifact

# transformers' name for a linear module, and vLLM's for the one that takes the same input.
LEAVES = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj", "q_a_proj": "fused_qkv_a_proj"}
FOLDED_INTO_THOSE = ("k_proj", "v_proj", "up_proj", "kv_a_proj_with_mqa", "lm_head")
RENAMED = {
    "mixtral": {".mlp.": ".block_sparse_moe."},
    "hy_v3": {".shared_experts.": ".shared_mlp."},
    "gemma3n_text": {
        **{f"{n}.self_attn.qkv_proj": f"{n}.self_attn.q_proj" for n in (2, 3)},
        **{f"model.{m}": f"model.self_decoder.{m}" for m in ("altup_proj", "per_layer_model")},
    },
}


def observe(folder, samples):
    """For each artifact key, one tensor a sample: [tokens, width] or [tokens, heads, width]."""
    seen = defaultdict(list)
    config = AutoConfig.from_pretrained(folder)
    draft = _make_room_for_the_draft(folder, config)
    model = AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, attn_implementation=_observed_attention(seen)
    )
    for name, module in model.named_modules():
        parent, _, leaf = name.rpartition(".")
        if isinstance(module, torch.nn.Linear) and leaf not in FOLDED_INTO_THOSE:
            _watch_linear(module, seen[f"{parent}.{LEAVES.get(leaf, leaf)}"])
        elif leaf == "experts":
            _watch_experts(module, parent, seen)
    with torch.no_grad():
        for ids in samples:
            if draft:
                _feed_the_draft(folder, model, ids, seen)
            model(torch.tensor([ids]))

    renamed = RENAMED.get(config.model_type, {})
    if draft:
        renamed = renamed | {
            f"{draft}.{m}.": f"{draft}.mtp_block.{m}." for m in ("self_attn", "mlp")
        }
    for old, new in renamed.items():
        seen = {key.replace(old, new): pieces for key, pieces in seen.items()}
    return dict(seen)


def _watch_linear(module, pieces):
    module.register_forward_pre_hook(lambda _, inputs: pieces.append(inputs[0].flatten(0, -2)))


def _observed_attention(seen):
    def attention(module, query, key, value, *args, **kwargs):
        block = f"model.layers.{module.layer_idx}.self_attn"
        sides = {"k": key[0].transpose(0, 1), "v": value[0].transpose(0, 1)}
        if hasattr(module, "kv_b_proj"):
            rotary = sides["k"][:, 0, module.qk_nope_head_dim :]
            sides = {"k": torch.cat([seen[f"{block}.kv_b_proj"][-1], rotary], dim=1)[:, None]}
        for side, values in sides.items():
            seen[f"{block}.attn.{side}_cache"].append(values)
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    AttentionInterface.register("observed", attention)
    AttentionMaskInterface.register("observed", sdpa_mask)
    return "observed"


def _watch_experts(module, block, seen):
    def hook(_, inputs):
        tokens, chosen, _ = inputs
        seen[f"{block}.gate"].append(tokens)
        for expert, weight in enumerate(module.gate_up_proj):
            routed = tokens[(chosen == expert).any(dim=1)]
            gate, up = (routed @ weight.T).chunk(2, dim=-1)
            for matmul, values in (("gate_up_proj", routed), ("down_proj", silu(gate) * up)):
                seen[f"{block}.experts.{expert}.{matmul}"].append(values)
                seen[f"{block}.experts.{matmul}"].append(values)

    module.register_forward_pre_hook(hook)


def _make_room_for_the_draft(folder, config):
    """transformers has no MTP, but it loads that layer's decoder block as one more layer."""
    if not json.loads((folder / "config.json").read_text()).get("num_nextn_predict_layers"):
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
        normed = [rms_norm(x, w.shape, w, 1e-6) for x, w in ((embedded, enorm), (hidden, hnorm))]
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
            assert file.name.startswith("mtp_") == (".mtp_block." in key or "eh_proj" in key)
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
