"""llm-compressor's fastest way to a static FP8 checkpoint. `benchmarks.whole_job` runs this.

The whole model is on the device, the rows go through it once in batches, and weights are rounded to
nearest.
"""

import argparse
from pathlib import Path

import torch
import transformers

from benchmarks.floor import BATCH_ROWS
from benchmarks.workloads import DEVICE
from tests.support.rows import read_rows

KV_SCALES = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}


def quantize(model, batches, *, kv_scales):
    """Only this needs the peer, so the rest can be tested without it."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    recipe = QuantizationModifier(
        targets="Linear",
        scheme="FP8",
        ignore=["lm_head"],
        kv_cache_scheme=KV_SCALES if kv_scales else None,
    )
    # It insists on a tokenizer, though the rows are token ids already.
    oneshot(
        model=model,
        processor=transformers.ByT5Tokenizer(),
        dataset=batches,
        recipe=recipe,
        pipeline="basic",
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "rows", "checkpoint"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--kv-scales", action="store_true")
    options = parser.parse_args(arguments)
    placed = {"device_map": DEVICE} if DEVICE == "cuda" else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(options.source, **placed)
    rows = [{"input_ids": torch.tensor(ids)} for ids in read_rows(options.rows)]
    quantize(model, torch.utils.data.DataLoader(rows, BATCH_ROWS), kv_scales=options.kv_scales)
    model.save_pretrained(options.checkpoint)


if __name__ == "__main__":
    main()
