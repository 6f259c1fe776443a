"""Model shapes to time, with random weights and random tokens."""

import json
import random
from dataclasses import dataclass

import torch

PROMPT_TOKENS = 4096

LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "max_position_embeddings": 8192,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@dataclass(frozen=True)
class Workload:
    config: dict
    prompts: int

    def write(self, folder):
        """Returns the model's folder, the dataset's file and the token ids in it."""
        model, rows = folder / "source", folder / "rows.jsonl"
        model.mkdir()
        (model / "config.json").write_text(json.dumps(self.config))
        vocabulary, generator = range(self.config["vocab_size"]), random.Random(0)
        samples = [generator.choices(vocabulary, k=PROMPT_TOKENS) for _ in range(self.prompts)]
        rows.write_text("".join(f'{{"input_ids": {ids}}}\n' for ids in samples))
        return model, rows, samples


WORKLOADS = {"llama-3-8b": Workload(LLAMA_3_8B, prompts=32)}


@torch.no_grad()
def enliven(model):
    """vLLM's dummy weights are so small that activations vanish, and with them any routing."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=1 if "embed" in name else 0.01)
        else:
            weight.fill_("norm" in name)
