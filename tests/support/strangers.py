"""Tiny random models of classes that no family has tested, which the generic adapter must judge."""

from tests.support.families import EXPERT_WIDTH, EXPERTS, HIDDEN, TOP_K, VOCABULARY
from tests.support.family_checks import text_rows
from tests.support.jobs import LENGTHS, write_job
from tests.support.modern import (
    DELTA_NET,
    LIKE_QWEN,
    MODERN,
    TEXT,
    TOWER,
    Recipe,
)
from tests.support.rows import write_rows


def _without(*keys):
    return {key: value for key, value in TEXT.items() if key not in keys}


_PLAIN = _without("head_dim")
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_expand": 2}
_SPARSE = {"intermediate_size": EXPERT_WIDTH, "num_experts_per_tok": TOP_K}
_ERNIE = _PLAIN | {"moe_intermediate_size": EXPERT_WIDTH, "moe_num_experts": EXPERTS}
_ERNIE |= {"moe_k": TOP_K, "moe_num_shared_experts": 1, "moe_layer_start_index": 1}
_SMALL = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": 2}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 5, 5]}

STRANGERS = {
    "mistral": Recipe("MistralForCausalLM", TEXT),
    "olmo2": Recipe("Olmo2ForCausalLM", _PLAIN),
    "gemma2": Recipe("Gemma2ForCausalLM", TEXT | {"query_pre_attn_scalar": 32}),
    "cohere": Recipe("CohereForCausalLM", _PLAIN | {"logit_scale": 1.0}),
    "starcoder2": Recipe("Starcoder2ForCausalLM", _PLAIN),
    "gpt2": Recipe("GPT2LMHeadModel", _SMALL | {"n_head": 4}),
    "gpt_neox": Recipe("GPTNeoXForCausalLM", _without("head_dim", "num_key_value_heads")),
    "falcon": Recipe("FalconForCausalLM", _SMALL | {"num_attention_heads": 4}),
    "phi": Recipe("PhiForCausalLM", _PLAIN),
    "qwen2_moe": Recipe("Qwen2MoeForCausalLM", _PLAIN | LIKE_QWEN),
    "olmoe": Recipe("OlmoeForCausalLM", _PLAIN | _SPARSE | {"num_experts": EXPERTS}),
    "ernie4_5_moe": Recipe("Ernie4_5_MoeForCausalLM", _ERNIE),
    "granitemoehybrid": Recipe(
        "GraniteMoeHybridForCausalLM",
        _PLAIN
        | _MAMBA
        | _SPARSE
        | {"num_local_experts": EXPERTS, "shared_intermediate_size": 128}
        | {"layer_types": ["mamba", "attention"]},
    ),
    "jamba": Recipe(
        "JambaForCausalLM",
        _PLAIN | {"num_experts": EXPERTS, "attn_layer_period": 2, "attn_layer_offset": 1},
    ),
    "falcon_h1": Recipe("FalconH1ForCausalLM", TEXT | _MAMBA | {"mamba_d_ssm": 256}),
    "lfm2": Recipe(
        "Lfm2ForCausalLM",
        _PLAIN | {"layer_types": ["conv", "full_attention"]},
        saved_config={"conv_dim": HIDDEN, "block_dim": HIDDEN},
    ),
    "mamba2": Recipe(
        "Mamba2ForCausalLM",
        _SMALL | {"num_heads": 8, "head_dim": 32, "state_size": 32, "n_groups": 2},
    ),
    "llava": Recipe(
        "LlavaForConditionalGeneration",
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": TOWER | {"image_size": 56, "patch_size": 14},
            "image_token_index": 3,
            "vision_feature_layer": -1,
        },
    ),
    "qwen2_5_vl": Recipe(
        "Qwen2_5_VLForConditionalGeneration",
        {
            "text_config": _PLAIN | {"rope_parameters": _ROPE},
            "vision_config": {"depth": 1, "hidden_size": 128, "intermediate_size": 256}
            | {"num_heads": 4, "out_hidden_size": HIDDEN},
        },
    ),
    "internvl": Recipe(
        "InternVLForConditionalGeneration",
        {
            "text_config": _PLAIN | {"model_type": "qwen2"},
            "vision_config": TOWER | {"image_size": 56, "patch_size": 14},
            "image_token_id": 3,
        },
    ),
    "smolvlm": Recipe("SmolVLMForConditionalGeneration", MODERN["idefics3"].config),
    "qwen3_5_text": Recipe("Qwen3_5ForCausalLM", TEXT | DELTA_NET),
    "gemma4_text": Recipe("Gemma4ForCausalLM", MODERN["gemma4"].config["text_config"]),
    "llama4_text": Recipe("Llama4ForCausalLM", MODERN["llama4"].config["text_config"]),
}


def write_stranger_job(folder, source, **sections):
    rows = write_rows(folder / "rows.jsonl", text_rows(LENGTHS))
    held_out = write_rows(folder / "held-out.jsonl", text_rows([100] * 8, seed=1))
    usual = {
        "quantization": {"scheme": "fp8-static"},
        "verification": {"dataset": {"uri": str(held_out), "samples": 8}},
    }
    return write_job(folder, source, rows, **usual | sections)
