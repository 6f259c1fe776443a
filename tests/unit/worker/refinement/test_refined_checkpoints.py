"""Refinement through the real stages. transformers judges the decoded checkpoints."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantcal_api.outcome import Cause
from quantcal_worker.checkpoint.writer import Writer
from quantcal_worker.common.errors import StageError
from quantcal_worker.planning import refinement
from quantcal_worker.quantization import layout
from quantcal_worker.stages.quantize import quantize
from quantcal_worker.workspace.context import JobContext
from tests.support.jobs import without_lock
from tests.support.models import write_tiny_model
from tests.support.modern import MODERN, dequantized, write_modern_model
from tests.support.refining import divergence, planned, written

QUICK = ("llama", "hy3", "llama4", "gemma4_edge", "nemotron_h_latent")
OLDER = ("llama", "hy3", "qwen2", "qwen3_moe", "mixtral", "granite_moe", "deepseek_v3")
# transformers loads these checkpoints only with the manual's help, or not at all.
UNLOADABLE = ("gemma4_moe", "qwen3_vl_moe", "gpt_oss_mxfp4", "granite_moe")


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family in QUICK else pytest.mark.slow)
        for family in (*OLDER, *MODERN)
        if family not in UNLOADABLE
    ],
)
def test_refining_lessens_the_divergence_on_other_rows(tmp_path, family):
    write = write_modern_model if family in MODERN else write_tiny_model
    source = write(tmp_path / "source", family)
    plain = dequantized(source, tmp_path / "plain") if "fp" in family else source
    rounded = written(tmp_path / "a", source, "disabled", errorFeedback=False, clipping=False)
    refined = written(tmp_path / "b", source)
    assert divergence(plain, refined) < 0.8 * divergence(plain, rounded)


@pytest.fixture
def in_segments(monkeypatch, tmp_path):
    """A shard for each of six layers, and two layers in a segment."""
    monkeypatch.setattr(layout, "SHARD_BYTES", 1)
    monkeypatch.setattr(refinement, "_SEGMENT_LAYERS", 2)
    return write_tiny_model(tmp_path / "source", "qwen3_moe", num_hidden_layers=6)


@pytest.mark.parametrize("scheme", ["w4a16", "nvfp4"])
def test_neither_writers_nor_interruptions_change_the_bytes(
    tmp_path, in_segments, monkeypatch, scheme
):
    settings = {"scheme": scheme, "smoothing": True, "lengths": (40, 33, 64)}
    whole = without_lock(written(tmp_path / "whole", in_segments, **settings))

    spec = planned(tmp_path / "shared", in_segments, parallelism=4, **settings)
    assert len(JobContext.open(spec).plan.refinement.segments) == 3
    for index in (3, 1, 0, 2):
        quantize(spec, index)
    assert without_lock(tmp_path / "shared/out/model") == whole

    spec, write, stored = planned(tmp_path / "cut", in_segments, **settings), Writer._store, []

    def die_after_every_third(self, shard, results):
        write(self, shard, results)
        stored.append(shard.file)
        if len(stored) % 3 == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Writer, "_store", die_after_every_third)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            quantize(spec)
    quantize(spec)
    assert len(stored) == len(set(stored))
    assert without_lock(tmp_path / "cut/out/model") == whole


def test_experts_that_see_no_token_stay_close_to_the_source(tmp_path):
    source = write_tiny_model(tmp_path / "source", "qwen3_moe")
    rounded = written(tmp_path / "a", source, "disabled", errorFeedback=False, clipping=False)
    refined = written(tmp_path / "b", source, lengths=(3,))
    assert divergence(source, refined) < 1.3 * divergence(source, rounded)


@pytest.mark.parametrize("scheme", ["w4a16", "int8-dynamic", "nvfp4"])
def test_a_nan_in_an_expert_is_named_and_not_written(tmp_path, scheme):
    source, name = write_tiny_model(tmp_path / "source", "qwen3_moe"), "experts.1.down_proj.weight"
    for file in source.glob("*.safetensors"):
        tensors = {key: values.clone() for key, values in load_file(file).items()}
        for key in filter(lambda key: key.endswith(name), tensors):
            tensors[key][0, 0] = torch.nan
        save_file(tensors, file)
    with pytest.raises(StageError, match=f"{name} holds NaN"):
        written(tmp_path / "job", source, scheme=scheme)


def test_a_layer_that_does_not_fit_ends_with_advice(tmp_path, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("quantcal_worker.refinement.layer.solve", exhaust)
    with pytest.raises(StageError, match="refine to disabled") as caught:
        written(tmp_path / "job", write_tiny_model(tmp_path / "source", "llama"))
    assert caught.value.cause is Cause.OUT_OF_GPU_MEMORY
