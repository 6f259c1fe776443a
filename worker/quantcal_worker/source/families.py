"""What is known of each model family, by its `model_type`. Any other is left to vLLM."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final


@dataclass(frozen=True)
class Family:
    architecture: str | None = None
    """The class that tests have run. Its config and tensor names are checked without vLLM."""
    smoothable: bool = False
    """Whether a test shows that folding factors into it leaves its output as it was."""
    published_names: Mapping[str, str] | None = None
    """transformers stacks experts in memory, where it may also have names of its own: what to
    replace in those. Some families stack them transposed or interleaved under the same names, so
    with None they are not taken apart."""


FAMILIES: Final = {
    "deepseek_v3": Family("DeepseekV3ForCausalLM", smoothable=True, published_names={}),
    "gemma3n_text": Family("Gemma3nForCausalLM"),
    "granitemoe": Family("GraniteMoeForCausalLM", smoothable=True),
    "hy_v3": Family(
        "HYV3ForCausalLM",
        smoothable=True,
        published_names={
            ".mlp.gate.weight": ".mlp.router.gate.weight",
            ".mlp.e_score_correction_bias": ".mlp.expert_bias",
            ".mlp.shared_experts.": ".mlp.shared_mlp.",
        },
    ),
    "kimi_k2": Family(published_names={}),
    "llama": Family("LlamaForCausalLM", smoothable=True),
    "mixtral": Family(
        "MixtralForCausalLM",
        smoothable=True,
        published_names={
            ".mlp.": ".block_sparse_moe.",
            ".gate_proj.": ".w1.",
            ".up_proj.": ".w3.",
            ".down_proj.": ".w2.",
        },
    ),
    "qwen2": Family("Qwen2ForCausalLM", smoothable=True),
    "qwen2_moe": Family(published_names={}),
    "qwen3": Family("Qwen3ForCausalLM", smoothable=True),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", smoothable=True, published_names={}),
}


def family_of(model_type: str) -> Family:
    return FAMILIES.get(model_type, Family())
