"""Reads a checkpoint of any format as its loader would. None of the worker's code is used here.

It is stricter than the loaders, which cast by value and pass over what they do not know.
"""

import json
from pathlib import Path

from tests.support.decoding import ascend, compressed_tensors, fp8, modelopt, sglang, slimquant
from tests.support.decoding.checkpoint import Checkpoint

METHODS = {
    "compressed-tensors": compressed_tensors.read,
    "fp8": fp8.read,
    "modelopt": modelopt.read,
    "w8a8_int8": sglang.read,
    "slimquant_w4a8": slimquant.read,
}


def decode(folder):
    checkpoint = Checkpoint(Path(folder))
    quantization = checkpoint.config.get("quantization_config")
    description = checkpoint.folder / "quant_model_description.json"
    if description.exists():
        assert quantization is None, "a quantization_config hides the description"
        ascend.read(checkpoint, json.loads(description.read_text()))
    else:
        METHODS[quantization["quant_method"]](checkpoint, quantization)
    return checkpoint.finish()
