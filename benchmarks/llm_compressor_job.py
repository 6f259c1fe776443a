"""llm-compressor's fastest way to a static FP8 checkpoint. `benchmarks.whole_job` runs this.

The whole model is on the device, the rows go through it once in batches, and weights are rounded to
nearest. With --gptq it prints the seconds of its GPTQ for W4A16, for `benchmarks.refinement`.
"""

import argparse
import time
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


def time_gptq(model, batches):
    """Its sequential pipeline also gives each layer the inputs that the quantized ones make."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    recipe = GPTQModifier(targets="Linear", scheme="W4A16", ignore=["lm_head", r"re:.*mlp\.gate$"])
    start = time.perf_counter()
    oneshot(model=model, processor=transformers.ByT5Tokenizer(), dataset=batches, recipe=recipe)
    return time.perf_counter() - start


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "rows"):
        parser.add_argument(name, type=Path)
    result = parser.add_mutually_exclusive_group(required=True)
    result.add_argument("checkpoint", type=Path, nargs="?")
    result.add_argument("--gptq", action="store_true")
    parser.add_argument("--kv-scales", action="store_true")
    options = parser.parse_args(arguments)
    placed = {"device_map": DEVICE} if DEVICE == "cuda" else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(options.source, **placed)
    rows = [{"input_ids": torch.tensor(ids)} for ids in read_rows(options.rows)]
    batches = torch.utils.data.DataLoader(rows, BATCH_ROWS)
    if options.gptq:
        print(time_gptq(model, batches))
        return
    quantize(model, batches, kv_scales=options.kv_scales)
    model.save_pretrained(options.checkpoint)


if __name__ == "__main__":
    main()
