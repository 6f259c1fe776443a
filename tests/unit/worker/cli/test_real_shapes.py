"""`plan` on sparse files with the shapes of published models.

The configs are transformers' defaults for each class, which are those of these models.
"""

import json

import pytest
import torch

from quantcal_worker.storage.safetensors import make_header
from tests.support.jobs import write_job
from tests.support.rows import write_token_rows

GIB = 2**30
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}


def write_empty_model(folder, architecture, **settings):
    import transformers

    model_class = getattr(transformers, architecture)
    config = model_class.config_class(architectures=[architecture], dtype="bfloat16")
    with torch.device("meta"):
        shapes = {n: tuple(t.shape) for n, t in model_class(config).state_dict().items()}
    tensors = []
    for name, shape in shapes.items():
        if settings == MXFP4 and len(shape) == 3:
            groups = (shape[0], shape[2], shape[1] // 32)
            tensors += [(f"{name}_blocks", "U8", (*groups, 16), 1)]
            tensors += [(f"{name}_scales", "U8", groups, 1)]
        else:
            tensors.append((name, "BF16", shape, 2))
    entries = [(*tensor[:3], torch.Size(tensor[2]).numel() * tensor[3]) for tensor in tensors]
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config.to_dict() | settings))
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(make_header(entries, {})) + sum(entry[3] for entry in entries))
    return folder


# The sizes follow from the makers' counts of weights: 35 and 109 billion, and 60.8 GiB for gpt-oss.
@pytest.mark.parametrize(
    ("architecture", "settings", "scheme", "source", "checkpoint", "gpus"),
    [
        ("Qwen3_5MoeForConditionalGeneration", {}, "fp8-static", 70e9, 35e9 * 1.04, (1, 1)),
        ("Llama4ForConditionalGeneration", {}, "w4a16", 218e9, 109e9 * 0.56, (4, 1)),
        ("GptOssForCausalLM", MXFP4, "fp8-static", 60.8 * GIB, 60 * GIB, (1, 1)),
    ],
    ids=["Qwen3.5-35B-A3B", "Llama-4-Scout", "gpt-oss-120b"],
)
def test_plan_gives_the_sizes_and_the_gpus_without_reading_the_weights(
    tmp_path, quantcal, architecture, settings, scheme, source, checkpoint, gpus
):
    model = write_empty_model(tmp_path / "large", architecture, **settings)
    job = write_job(
        tmp_path,
        model,
        write_token_rows(tmp_path / "long.jsonl", [512] * 40),
        engine={"device": "cuda"},
        quantization={"scheme": scheme, "kvCache": {}},
        verification={"args": {"moe_backend": "marlin"}} if settings else {},
    )
    result = quantcal("plan", job, "--json")
    assert result.exit_code == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["modelBytes"] == pytest.approx(source, rel=0.03)
    assert found["checkpointBytes"] == pytest.approx(checkpoint, rel=0.03)
    assert tuple(found["fewestGpus"].values()) == gpus
    assert found["fingerprint"] == "unknown"
