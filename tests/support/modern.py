"""Writes tiny random models of the families that transformers builds, laid out as published."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

from tests.support import processors
from tests.support.families import EXPERT_WIDTH, EXPERTS, HIDDEN, SIZES, TOP_K, VOCABULARY
from tests.support.models import configure, stack_experts

TEXT = SIZES | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SPARSE = {"moe_intermediate_size": EXPERT_WIDTH, "num_experts_per_tok": TOP_K}
LIKE_DEEPSEEK = SPARSE | {"n_routed_experts": EXPERTS, "n_group": 1, "topk_group": 1}
LIKE_QWEN = SPARSE | {"num_experts": EXPERTS, "shared_expert_intermediate_size": EXPERT_WIDTH}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LOCAL_THEN_GLOBAL = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32}
TOWER = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}


@dataclass(frozen=True)
class Recipe:
    architecture: str
    config: dict
    processor: Callable | None = None
    edits: tuple[Callable, ...] = ()
    """These turn the tensors that transformers saves into those that the maker publishes."""
    saved_config: dict | None = None


def _qwen_vision(text, rotary_sections, deepstack=()):
    rope = {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "mrope_section": rotary_sections,
        "mrope_interleaved": True,
        "partial_rotary_factor": 2 * sum(rotary_sections) / text["head_dim"],
    }
    tower = {"depth": 1, "hidden_size": 128, "intermediate_size": 256, "num_heads": 4}
    tower |= {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 64}
    return {
        "text_config": text | {"rope_parameters": rope},
        "vision_config": tower | {"deepstack_visual_indexes": list(deepstack)},
        **processors.token_ids(processors.QWEN_TOKENS, "_id"),
    }


def _gemma4(**text):
    text = TEXT | LOCAL_THEN_GLOBAL | {"global_head_dim": 64} | text
    tower = TOWER | {"num_key_value_heads": 4, "head_dim": 32, "position_embedding_size": 1024}
    tower |= {"default_output_length": 70}
    ids = processors.token_ids(processors.GEMMA4_TOKENS, "_id")
    ids["eoa_token_index"] = ids.pop("eoa_token_id")
    config = {"text_config": text, "vision_config": tower, **ids}
    return Recipe("Gemma4ForConditionalGeneration", config, processors.gemma4)


def _copy_layer(tensors, source, target):
    layer = {name.removeprefix(source): t for name, t in tensors.items() if name.startswith(source)}
    tensors |= {target + name: values.flip(0) for name, values in layer.items()}


def _add_projection(tensors, name, norms, gain):
    tensors[f"{name}.weight"] = (torch.randn(HIDDEN, 2 * HIDDEN) / 16).bfloat16()
    tensors |= {f"{norm}.weight": (gain + torch.randn(HIDDEN) / 4).bfloat16() for norm in norms}


def _qwen_draft(tensors):
    last = next(name for name in tensors if name.endswith(".layers.1.input_layernorm.weight"))
    _copy_layer(tensors, last.removesuffix("input_layernorm.weight"), "mtp.layers.0.")
    norms = ("mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden")
    _add_projection(tensors, "mtp.fc", norms, gain=0)


def _glm_draft(tensors):
    draft = "model.layers.2."
    _copy_layer(tensors, "model.layers.1.", draft)
    norms = [draft + name for name in ("enorm", "hnorm", "shared_head.norm")]
    _add_projection(tensors, f"{draft}eh_proj", norms, gain=1)
    tensors[f"{draft}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{draft}shared_head.head.weight"] = tensors["lm_head.weight"].clone()


def _nemotron_draft(tensors):
    _copy_layer(tensors, "backbone.layers.2.", "mtp.layers.0.")
    _copy_layer(tensors, "backbone.layers.3.", "mtp.layers.1.")
    norms = ("mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.1.final_layernorm")
    _add_projection(tensors, "mtp.layers.0.eh_proj", norms, gain=1)


def _stack(tensors):
    stack_experts(tensors, "experts.gate_up_proj", "experts.down_proj")


def transpose_stacks(tensors):
    tensors |= {n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n}


def _to_block_fp8(tensors):
    """Each block's scale is a power of two, so that bfloat16 holds the values exactly."""
    for name in [name for name in tensors if re.search(r"layers.*_(proj|qkv|z)(.weight)?$", name)]:
        *experts, rows, columns = tensors[name].shape
        scales = torch.randint(-10, -6, (*experts, rows // 128, columns // 128)).float().exp2()
        spread = scales.repeat_interleave(128, -1).repeat_interleave(128, -2)
        tensors[name] = (tensors[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales


def _to_mxfp4(tensors):
    """Draws the bytes themselves, with scales that keep each expert's outputs near 1."""
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, groups, dtype=torch.uint8)


_GEMMA3 = TEXT | LOCAL_THEN_GLOBAL | {"query_pre_attn_scalar": 32}
_GEMMA4 = {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
_GEMMA4 |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0}
_GPT_OSS = TEXT | {"head_dim": 64, "max_position_embeddings": 131072, "sliding_window": 32}
_GPT_OSS |= {"intermediate_size": 128, "num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K}
_NEMOTRON = {key: value for key, value in TEXT.items() if key != "num_hidden_layers"}
_NEMOTRON |= LIKE_DEEPSEEK | {"hybrid_override_pattern": "M-*E"}
_NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 32}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": EXPERT_WIDTH}
_WITH_DRAFT = {"mtp_num_hidden_layers": 1}

MODERN = {
    "qwen3_5": Recipe(
        "Qwen3_5ForConditionalGeneration",
        _qwen_vision(TEXT | DELTA_NET | _WITH_DRAFT, [3, 3, 2]),
        processors.qwen,
        (_qwen_draft,),
    ),
    "qwen3_5_moe": Recipe(
        "Qwen3_5MoeForConditionalGeneration",
        _qwen_vision(TEXT | DELTA_NET | LIKE_QWEN | _WITH_DRAFT, [3, 3, 2]),
        processors.qwen,
        (_qwen_draft, _stack),
    ),
    "qwen3_5_moe_fp8": Recipe(
        "Qwen3_5MoeForConditionalGeneration",
        _qwen_vision(TEXT | DELTA_NET | LIKE_QWEN, [3, 3, 2]),
        processors.qwen,
        (_stack, _to_block_fp8),
        {
            "quantization_config": {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "weight_block_size": [128, 128],
                "modules_to_not_convert": [
                    *(f"model.language_model.layers.0.linear_attn.in_proj_{end}" for end in "ab"),
                    *(f"model.visual.blocks.0.attn.{name}" for name in ("qkv", "proj")),
                    *(
                        f"model.visual.{part}.linear_fc{n}"
                        for part in ("blocks.0.mlp", "merger")
                        for n in (1, 2)
                    ),
                    *("lm_head", "mlp.gate", "shared_expert_gate"),
                ],
            }
        },
    ),
    "qwen3_next": Recipe(
        "Qwen3NextForCausalLM",
        TEXT | DELTA_NET | LIKE_QWEN,
        edits=(_qwen_draft,),
        saved_config={"layer_types": None, "full_attention_interval": 2},
    ),
    "qwen3_vl": Recipe(
        "Qwen3VLForConditionalGeneration", _qwen_vision(TEXT, [6, 5, 5], [0]), processors.qwen
    ),
    "qwen3_vl_moe": Recipe(
        "Qwen3VLMoeForConditionalGeneration",
        # transformers could not tell that a square stack is transposed.
        _qwen_vision(
            TEXT
            | SPARSE
            | {"num_experts": EXPERTS, "moe_intermediate_size": 256, "norm_topk_prob": True},
            [6, 5, 5],
            [0],
        ),
        processors.qwen,
        (transpose_stacks,),
    ),
    "gemma3": Recipe(
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _GEMMA3,
            "vision_config": TOWER | {"image_size": 56, "patch_size": 14, "vision_use_head": False},
            "mm_tokens_per_image": 4,
            **processors.token_ids(processors.GEMMA3_TOKENS, "_index"),
        },
        processors.gemma3,
    ),
    "gemma3_text": Recipe("Gemma3ForCausalLM", _GEMMA3),
    "gemma4": _gemma4(**_GEMMA4),
    "gemma4_moe": _gemma4(
        **_GEMMA4,
        enable_moe_block=True,
        num_experts=EXPERTS,
        top_k_experts=TOP_K,
        moe_intermediate_size=EXPERT_WIDTH,
    ),
    # As the small models: each layer has inputs of its own, and the last two share caches.
    "gemma4_edge": _gemma4(
        num_hidden_layers=4,
        layer_types=LOCAL_THEN_GLOBAL["layer_types"] * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=128,
        vocab_size_per_layer_input=VOCABULARY,
    ),
    "gpt_oss": Recipe("GptOssForCausalLM", _GPT_OSS),
    "gpt_oss_mxfp4": Recipe(
        "GptOssForCausalLM",
        # On Hopper, vLLM's Triton kernel for MXFP4 needs more than 128 outputs.
        _GPT_OSS | {"hidden_size": 256},
        edits=(_to_mxfp4,),
        saved_config={
            "quantization_config": {
                "quant_method": "mxfp4",
                "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"],
            }
        },
    ),
    "llama4": Recipe(
        "Llama4ForConditionalGeneration",
        {
            "text_config": TEXT
            | {"intermediate_size": EXPERT_WIDTH, "intermediate_size_mlp": 256}
            | {"num_local_experts": EXPERTS, "interleave_moe_layer_step": 2}
            | {"no_rope_layer_interval": 2, "attention_chunk_size": 512},
            "vision_config": TOWER
            | {"image_size": 56, "intermediate_size": 512, "vision_output_dim": 128}
            | {"projector_input_dim": 128, "projector_output_dim": 128},
            "boi_token_index": 3,
            "eoi_token_index": 4,
            "image_token_index": 5,
        },
        processors.llama4,
    ),
    "glm4_moe": Recipe(
        "Glm4MoeForCausalLM",
        TEXT | LIKE_DEEPSEEK | {"attention_bias": True, "use_qk_norm": True},
        edits=(_glm_draft,),
        saved_config={"num_nextn_predict_layers": 1},
    ),
    "mistral3": Recipe(
        "Mistral3ForConditionalGeneration",
        {
            "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": TOWER
            | {"model_type": "pixtral", "head_dim": 32, "image_size": 56, "patch_size": 14},
            "image_token_index": 3,
            "tie_word_embeddings": False,
        },
        processors.mistral3,
    ),
    "phi3": Recipe("Phi3ForCausalLM", TEXT | {"original_max_position_embeddings": 1024}),
    "nemotron_h": Recipe("NemotronHForCausalLM", _NEMOTRON),
    # As Nemotron 3 Super: the experts work on a latent, and there is an MTP layer.
    "nemotron_h_latent": Recipe(
        "NemotronHForCausalLM",
        _NEMOTRON | {"moe_latent_size": HIDDEN},
        edits=(_nemotron_draft,),
        saved_config={"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"},
    ),
    "minimax_m2": Recipe(
        "MiniMaxM2ForCausalLM",
        TEXT
        | {"intermediate_size": EXPERT_WIDTH, "num_local_experts": EXPERTS}
        | {"num_experts_per_tok": TOP_K, "rotary_dim": 16, "scoring_func": "sigmoid"}
        | {"use_routing_bias": True, "use_qk_norm": True, "num_mtp_modules": 3},
    ),
    # vLLM's kernels fix these head sizes.
    "deepseek_v32": Recipe(
        "DeepseekV32ForCausalLM",
        TEXT
        | LIKE_DEEPSEEK
        | {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "head_dim": 64}
        | {"qk_rope_head_dim": 64, "v_head_dim": 128, "num_key_value_heads": 4}
        | {"first_k_dense_replace": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    ),
    "idefics3": Recipe(
        "Idefics3ForConditionalGeneration",
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": TOWER | {"image_size": 64, "patch_size": 16},
            "scale_factor": 2,
            "image_token_id": 4,
            "pad_token_id": 0,
        },
        processors.idefics3,
    ),
}


def write_modern_model(folder, family):
    return write_model(folder, MODERN[family])


def write_model(folder, recipe):
    import transformers

    model_class = getattr(transformers, recipe.architecture)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**recipe.config))
    for name, parameter in model.named_parameters():
        _draw(name, parameter.data, recipe.config.get("hidden_size", HIDDEN))
    for parameter in model.parameters():  # Casting the model would spoil Llama 4's complex buffer.
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(folder)

    file = folder / "model.safetensors"
    tensors = {name: values.clone() for name, values in load_file(file).items()}
    for edit in recipe.edits:
        edit(tensors)
    save_file(tensors, file, {"format": "pt"})
    configure(folder, **recipe.saved_config or {})
    if recipe.processor:
        recipe.processor().save_pretrained(folder)
    return folder


def _draw(name, values, width):
    """With transformers' own small weights a block would change little, and so hide a fault."""
    if values.ndim in (2, 3) and "conv" not in name:
        values.normal_(0, width**-0.5)
    elif name.endswith("bias"):
        values += torch.randn_like(values) / 20
    elif values.ndim == 1 and "norm" in name:
        values += torch.randn_like(values) / 4


def dequantized(source, folder):
    """Returns a copy of a block-FP8 or MXFP4 source with the values that it stands for."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    for name in [name.removesuffix("_scale_inv") for name in tensors if "_scale_inv" in name]:
        spread = tensors.pop(f"{name}_scale_inv").repeat_interleave(128, -1)
        tensors[name] = tensors[name].float() * spread.repeat_interleave(128, -2)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        packed = (tensors.pop(f"{name}_{part}") for part in ("blocks", "scales"))
        tensors[name] = convert_moe_packed_tensors(*packed).contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    configure(folder, quantization_config=None)
    return folder
