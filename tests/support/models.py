"""Tiny random checkpoints, laid out as their makers publish them, and rows to feed them."""

import json
import random

import torch
from safetensors.torch import save_file

HIDDEN, VOCABULARY, HEADS, KV_HEADS, HEAD_SIZE, MLP_WIDTH, LAYERS = 128, 512, 4, 2, 32, 256, 2

COMMON_CONFIG = {
    "hidden_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "intermediate_size": MLP_WIDTH,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
}


def linear(name, outputs, inputs):
    return {f"{name}.weight": (outputs, inputs)}


def norm(name, width=HIDDEN):
    return {f"{name}.weight": (width,)}


def attention(config, qk_norm):
    kv_width = config["num_key_value_heads"] * HEAD_SIZE
    shapes = {
        **linear("self_attn.q_proj", HEADS * HEAD_SIZE, HIDDEN),
        **linear("self_attn.k_proj", kv_width, HIDDEN),
        **linear("self_attn.v_proj", kv_width, HIDDEN),
        **linear("self_attn.o_proj", HIDDEN, HEADS * HEAD_SIZE),
    }
    if qk_norm:
        shapes |= norm("self_attn.q_norm", HEAD_SIZE) | norm("self_attn.k_norm", HEAD_SIZE)
    return shapes


def mlp(prefix, width=MLP_WIDTH, names=("gate_proj", "up_proj", "down_proj")):
    gate, up, down = (f"{prefix}.{name}" for name in names)
    return linear(gate, width, HIDDEN) | linear(up, width, HIDDEN) | linear(down, HIDDEN, width)


def llama(config):
    config |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    return [attention(config, qk_norm=False) | mlp("mlp")] * config["num_hidden_layers"]


def qwen3(config):
    config |= {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    return [attention(config, qk_norm=True) | mlp("mlp")] * config["num_hidden_layers"]


FAMILIES = {"llama": llama, "qwen3": qwen3}


def write_tiny_model(folder, family, seed=0, edit=None, **settings):
    """`settings` go into the config. `edit` may change the tensors before they are saved."""
    config = COMMON_CONFIG | settings
    shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN), **norm("model.norm")}
    if not config["tie_word_embeddings"]:
        shapes |= linear("lm_head", VOCABULARY, HIDDEN)
    for index, layer in enumerate(FAMILIES[family](config)):
        layer = layer | norm("input_layernorm") | norm("post_attention_layernorm")
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}

    generator = torch.Generator().manual_seed(seed)
    tensors = {name: _weight(name, shape, generator) for name, shape in shapes.items()}
    if edit:
        edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _weight(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 1:
        # Uneven norms make each module's range its own, so that a mix-up shows.
        return (1 + noise / 4).bfloat16()
    return (noise if "embed" in name else noise * shape[-1] ** -0.5).bfloat16()


def token_rows(lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


def write_token_rows(path, lengths, seed=0):
    path.write_text("".join(f'{{"input_ids": {row}}}\n' for row in token_rows(lengths, seed)))
    return path
