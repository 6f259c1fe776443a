"""A model to be moved and never run. The usual tiny ones would import torch."""

import json

import numpy as np
from safetensors.numpy import save_file


def write_bare_model(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    save_file({"model.norm.weight": np.arange(64, dtype=np.float32)}, folder / "model.safetensors")
    return folder
