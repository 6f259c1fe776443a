"""The statistics as transformers sees them. None of the worker's code is used here."""

from collections import defaultdict

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

# vLLM runs these as one module, under the second name.
FUSED = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"}
FOLDED_INTO_FUSED = ("k_proj", "v_proj", "up_proj", "lm_head")


def observe(folder, samples):
    """For each artifact key, one tensor a sample: [tokens, width] or [tokens, heads, width]."""
    seen = defaultdict(list)

    def attention(module, query, key, value, *args, **kwargs):
        for side, values in (("k", key), ("v", value)):
            name = f"model.layers.{module.layer_idx}.self_attn.attn.{side}_cache"
            seen[name].append(values[0].transpose(0, 1))
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    AttentionInterface.register("observed", attention)
    AttentionMaskInterface.register("observed", sdpa_mask)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="observed"
    )
    for name, module in model.named_modules():
        parent, _, leaf = name.rpartition(".")
        if isinstance(module, torch.nn.Linear) and leaf not in FOLDED_INTO_FUSED:
            key = f"{parent}.{FUSED.get(leaf, leaf)}"
            module.register_forward_pre_hook(lambda _, x, key=key: seen[key].append(x[0][0]))
    with torch.no_grad():
        for ids in samples:
            model(torch.tensor([ids]))
    return dict(seen)


def ranges(seen, per_head=False):
    expected = {}
    for key, pieces in seen.items():
        values = torch.cat(pieces)
        over = (0, 2) if per_head and values.ndim == 3 else tuple(range(values.ndim))
        expected[key] = {"min": values.amin(over).tolist(), "max": values.amax(over).tolist()}
    return expected


def assert_ranges_agree(actual, expected, tolerance):
    assert sorted(actual) == sorted(expected)
    for key, bounds in expected.items():
        for end in ("min", "max"):
            assert actual[key][end] == pytest.approx(bounds[end], rel=tolerance), (key, end)
