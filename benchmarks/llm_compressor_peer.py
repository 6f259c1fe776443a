"""llm-compressor's stock recipes, on the rows of `benchmarks.accuracy`, which runs this.

It needs an older transformers than ours, so it has a process and an environment of its own.
"""

import json
import sys
from pathlib import Path

from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoTokenizer

from benchmarks.divergence import (
    MODEL,
    TOKENS,
    log_probabilities,
    mean_kl,
    source_model,
    split_rows,
)


def settings(preset, weights=None, inputs=None):
    scheme = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    scheme["weights"] |= weights or {}
    if inputs:
        scheme["input_activations"] = inputs
    return {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}


STATIC_INT8 = {"num_bits": 8, "type": "int", "strategy": "tensor", "symmetric": True}
RECIPES = {
    "fp8-static": lambda: [QuantizationModifier(**settings("FP8"))],
    "int8-dynamic": lambda: [QuantizationModifier(**settings("W8A8"))],
    "int8-static": lambda: [
        SmoothQuantModifier(smoothing_strength=0.8),
        QuantizationModifier(**settings("W8A8", inputs=STATIC_INT8)),
    ],
    "w4a16": lambda: [GPTQModifier(**settings("W4A16", weights={"group_size": 64}))],
}


def main(articles, results):
    calibration, held_out = split_rows(articles)
    exact = log_probabilities(source_model(), held_out)
    masks = [[1] * len(ids) for ids in calibration]
    dataset = Dataset.from_dict({"input_ids": calibration, "attention_mask": masks})
    found = {}
    for scheme, recipe in RECIPES.items():
        model = source_model()
        oneshot(
            model=model,
            processor=AutoTokenizer.from_pretrained(MODEL),
            dataset=dataset,
            recipe=recipe(),
            max_seq_length=TOKENS,
            num_calibration_samples=len(calibration),
        )
        # The library's own hooks now round weights and inputs in each forward pass.
        assert model.model.layers[0].mlp.down_proj.quantization_enabled
        found[scheme] = mean_kl(exact, log_probabilities(model, held_out))
        Path(results).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
