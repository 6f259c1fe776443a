"""A checkpoint holds a tied matrix once, and no value that is not finite."""

import pytest
import torch

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.quantization import layout
from quantcal_worker.quantization.finite import check_result
from tests.support.models import configure, to_fp8_blocks, write_tiny_model
from tests.support.written import PLAIN, write_checkpoint

FP8 = {"scheme": "fp8-dynamic"} | PLAIN
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def tied(folder, edit):
    return write_tiny_model(folder, "qwen3", edit=edit, tie_word_embeddings=True)


def copy_head(tensors):
    tensors[HEAD] = tensors[EMBEDDING].clone()


def only_head(tensors):
    tensors[HEAD] = tensors.pop(EMBEDDING)


@pytest.mark.parametrize("edit", [copy_head, only_head])
def test_a_tied_matrix_is_published_once_however_it_was_stored(tmp_path, edit):
    plain = write_checkpoint(tmp_path / "a", tied(tmp_path / "plain", None), **FP8)
    assert write_checkpoint(tmp_path / "b", tied(tmp_path / "m", edit), **FP8).files == plain.files


def test_a_config_that_does_not_say_has_its_familys_default(tmp_path, model):
    configure(tied(model, copy_head), tie_word_embeddings=None)
    assert HEAD in write_checkpoint(tmp_path, model, **FP8).tensors  # Qwen3 is untied.


def test_a_tied_head_that_differs_in_one_value_is_refused(model, quantcal, job):
    def edit(tensors):
        copy_head(tensors)
        tensors[HEAD][-1, -1] += 1

    tied(model, edit)
    result = quantcal("plan", job(quantization=FP8))
    assert (result.exit_code, "set tie_word_embeddings to false" in result.stderr) == (2, True)


@pytest.mark.parametrize("embedding", [0.3, 0.6])
def test_the_shards_keep_their_names_without_the_head(embedding):
    head = int(embedding * layout.SHARD_BYTES)
    sizes = {EMBEDDING: head} | {
        f"model.layers.{n}": layout.SHARD_BYTES * 3 // 10 for n in range(5)
    }
    before = layout.pack_into_shards({HEAD: head} | sizes, 0)
    after = layout.pack_into_shards(sizes, head)
    assert len(after) == len(before)
    assert [name for shard in after for name in shard] == list(sizes)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize(
    "name", [EMBEDDING, "model.norm.weight", "model.layers.0.self_attn.q_proj.bias"]
)
def test_a_tensor_that_is_not_quantized_must_be_finite(tmp_path, name, value):
    def poison(tensors):
        tensors[name].view(-1)[-1] = value

    with pytest.raises(StageError, match=f"{name} would be published with NaN") as caught:
        write_checkpoint(tmp_path, write_tiny_model(tmp_path / "m", "qwen2", edit=poison), **FP8)
    assert caught.value.cause is Cause.NOT_FINITE
    assert not (tmp_path / "out/model/config.json").exists()


def test_a_value_that_overflows_as_it_is_cast_is_not_published(tmp_path):
    name = "model.layers.0.mlp.down_proj.weight"

    def edit(tensors):
        to_fp8_blocks(tensors)
        tensors[f"{name}_scale_inv"] *= 1e9

    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model = write_tiny_model(
        tmp_path / "m", "qwen3", edit=edit, dtype="float16", quantization_config=settings
    )
    with pytest.raises(StageError, match=f"{name} would be published"):
        write_checkpoint(tmp_path, model, {"engine": {"device": "cuda"}}, ignore=["mlp"], **FP8)


def test_exactly_the_fp8_bytes_that_torch_takes_for_nan_are_refused():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    is_nan = values.float().isnan()
    assert len(check_result("w", values[~is_nan])) == 254
    for value in values[is_nan].split(1):
        with pytest.raises(StageError):
            check_result("w", value)
