"""Runs a recipe of llm-compressor or auto-round on the rows of `benchmarks.accuracy`.

The peers need an older transformers than ours, so each has a process and an environment of its own.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme

from benchmarks.divergence import Subject, log_probabilities, mean_kl
from benchmarks.workloads import DEVICE

AUTO_ROUND, GPTQ, AWQ_GPTQ, SMOOTH_GPTQ = NAMES = ("auto-round", "gptq", "awq+gptq", "smooth+gptq")
"""The last three are llm-compressor's."""
RECIPES = {
    "w4a16": (AUTO_ROUND, AWQ_GPTQ, GPTQ),
    "nvfp4": (AUTO_ROUND, GPTQ),
    "nvfp4a16": (AUTO_ROUND, GPTQ),
    "mxfp4": (AUTO_ROUND, GPTQ),
    "mxfp8": (GPTQ,),
    "fp8-static": (GPTQ,),
    "int8-dynamic": (SMOOTH_GPTQ,),
    "int8-static": (SMOOTH_GPTQ,),
}
GROUP_SIZE = 64
_STATIC_INT8 = {"num_bits": 8, "type": "int", "strategy": "tensor", "observer": "static_minmax"}
_NVFP4_SEARCH = {"observer": "nvfp4_expanded_imatrix"}
# Each scheme's preset in compressed-tensors, with changes to its weights, and other inputs.
_PRESETS = {
    "w4a16": ("W4A16", {"group_size": GROUP_SIZE, "observer": "imatrix_mse"}, None),
    "nvfp4": ("NVFP4", _NVFP4_SEARCH, None),
    "nvfp4a16": ("NVFP4A16", _NVFP4_SEARCH, None),
    "mxfp4": ("MXFP4", {}, None),
    "mxfp8": ("MXFP8", {}, None),
    "fp8-static": ("FP8", {}, None),
    "int8-dynamic": ("W8A8", {}, None),
    "int8-static": ("W8A8", {}, _STATIC_INT8),
}
_AUTO_ROUND_SCHEMES = {
    "w4a16": {"scheme": "W4A16", "group_size": GROUP_SIZE},
    "nvfp4": {"scheme": "NVFP4"},
    "nvfp4a16": {"scheme": "NVFP4", "act_bits": 16, "act_data_type": "float"},
    "mxfp4": {"scheme": "MXFP4"},
}
_SMOOTHED = {
    "input_layernorm": ("q_proj", "k_proj", "v_proj"),
    "post_attention_layernorm": ("gate_proj", "up_proj"),
    "up_proj": ("down_proj",),
}


def gptq(scheme):
    from llmcompressor.modifiers.gptq import GPTQModifier

    preset, weights, inputs = _PRESETS[scheme]
    group = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    group["weights"] |= weights
    group["input_activations"] = inputs or group["input_activations"]
    ignored = ["lm_head", "re:.*router.*", r"re:.*mlp\.gate$"]
    return GPTQModifier(config_groups={"group_0": group}, ignore=ignored)


def with_llm_compressor(model, scheme, recipe, subject, rows):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

    steps = [AWQModifier()] if recipe == AWQ_GPTQ else []
    if recipe == SMOOTH_GPTQ:
        places = [[[f"re:.*{n}" for n in names], f"re:.*{at}"] for at, names in _SMOOTHED.items()]
        strength = 0.75 if scheme == "int8-static" else 0.5
        steps = [SmoothQuantModifier(smoothing_strength=strength, mappings=places)]
    masks = [[1] * len(ids) for ids in rows]
    oneshot(
        model=model,
        processor=subject.tokenizer(),
        dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": masks}),
        recipe=[*steps, gptq(scheme)],
        max_seq_length=subject.tokens,
        num_calibration_samples=len(rows),
    )
    # The library's own hooks now round weights and inputs in each forward pass.
    assert all(each.quantization_enabled for each in projections_of(model))
    return model


def with_auto_round(model, scheme, subject, rows, steps, mixed_bits, results):
    from auto_round import AutoRound, AutoScheme

    settings, dataset = _AUTO_ROUND_SCHEMES[scheme], [torch.tensor([ids]) for ids in rows]
    if mixed_bits:
        shared = {"group_size": GROUP_SIZE, "sym": True, "data_type": "int"}
        options = [shared | {"bits": bits} for bits in (4, 8)]
        fused = [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]]
        # Its search takes rows only as a file of texts.
        texts = results.with_name("texts.json")
        texts.write_text(json.dumps(subject.tokenizer().batch_decode(rows)))
        search = AutoScheme(avg_bits=mixed_bits, options=options, shared_layers=fused)
        search.nsamples, search.seqlen = len(rows), subject.tokens
        settings, dataset = {"scheme": search}, str(texts)
    tuner = AutoRound(
        model,
        subject.tokenizer(),
        dataset=dataset,
        nsamples=len(rows),
        seqlen=subject.tokens,
        iters=steps,
        enable_torch_compile=False,
        low_cpu_mem_usage=False,
        **settings,
    )
    model = tuner.quantize()[0].float().to(DEVICE)
    assert all(getattr(each, "orig_layer", each).bits <= 8 for each in projections_of(model))
    return model


def projections_of(model):
    """A peer that passed over stacked experts would seem far more accurate than it is."""
    assert all(weight.ndim < 3 for weight in model.parameters())
    return [each for name, each in model.named_modules() if name.endswith("_proj")]


def quantize(model, scheme, recipe, subject, rows, options):
    """Only this needs the peers, so the rest can be tested without them."""
    if recipe == AUTO_ROUND:
        return with_auto_round(
            model, scheme, subject, rows, options.steps, options.mixed_bits, options.results
        )
    return with_llm_compressor(model, scheme, recipe, subject, rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    Subject.add_arguments(parser)
    parser.add_argument("--scheme", choices=RECIPES, required=True)
    parser.add_argument("--recipe", choices=NAMES, required=True)
    parser.add_argument("--steps", type=int, default=200, help="auto-round's, for each layer")
    parser.add_argument("--mixed-bits", type=float, help="the size for auto-round's mixed search")
    parser.add_argument("--results", type=Path, required=True, help="the JSON file to write")
    options = parser.parse_args(arguments)
    subject = Subject.of(options)
    (rows, held_out), model = subject.split_rows(), subject.source_model()
    exact, start = log_probabilities(model, held_out), time.perf_counter()
    model = quantize(model, options.scheme, options.recipe, subject, rows, options)
    seconds = time.perf_counter() - start
    kl = mean_kl(exact, log_probabilities(model, held_out))
    options.results.write_text(json.dumps({"kl": kl, "seconds": seconds}))


if __name__ == "__main__":
    main()
