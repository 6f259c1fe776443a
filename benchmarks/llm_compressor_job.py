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


def time_gptq(options, batches):
    """Its sequential pipeline also gives each layer the inputs that the quantized ones make."""
    from llmcompressor import oneshot
    from llmcompressor.modeling.moe.linearize import load_quantizable_moe
    from llmcompressor.modifiers.gptq import GPTQModifier

    start = time.perf_counter()
    with load_quantizable_moe():
        model = load(options.source)
    oneshot(
        model=model,
        processor=transformers.ByT5Tokenizer(),
        dataset=batches,
        recipe=GPTQModifier(targets="Linear", scheme="W4A16", ignore=["lm_head", r"re:.*\.gate$"]),
        moe_calibrate_all_experts=options.gptq == "all",
    )
    model.save_pretrained(options.checkpoint)
    return time.perf_counter() - start


def load(source):
    placed = {"device_map": DEVICE} if DEVICE == "cuda" else {}
    return transformers.AutoModelForCausalLM.from_pretrained(source, **placed)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "rows", "checkpoint"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--gptq", choices=["all", "routed"], help="the tokens that an expert gets")
    parser.add_argument("--kv-scales", action="store_true")
    options = parser.parse_args(arguments)
    rows = [{"input_ids": torch.tensor(ids)} for ids in read_rows(options.rows)]
    batches = torch.utils.data.DataLoader(rows, BATCH_ROWS)
    if options.gptq:
        print(time_gptq(options, batches))
        return
    model = load(options.source)
    quantize(model, batches, kv_scales=options.kv_scales)
    model.save_pretrained(options.checkpoint)


if __name__ == "__main__":
    main()
