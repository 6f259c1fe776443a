"""Writers can share the work, restart it, and fail in the middle of it."""

import pytest

from quantcal_worker.checkpoint import conversion
from quantcal_worker.model.weights import WeightReader
from quantcal_worker.quantization import layout
from quantcal_worker.stages.quantize import quantize
from tests.support.jobs import contents, without_lock
from tests.support.models import write_tiny_model
from tests.support.stored import prepare_and_merge
from tests.support.written import PLAIN, small_job, write_checkpoint

INT8 = {"scheme": "int8-dynamic", "format": "ascend", "clipping": False, "errorFeedback": False}


@pytest.fixture(autouse=True)
def _a_file_for_each_layer(monkeypatch):
    monkeypatch.setattr(layout, "SHARD_BYTES", 200_000)


def test_refined_weights_are_the_same_bytes_for_any_parallelism(tmp_path, model):
    alone = contents(write_checkpoint(tmp_path / "alone", model, scheme="w4a16").folder)
    for writers in (2, 7):  # The second is more than there are files.
        folder = tmp_path / str(writers)
        spec = prepare_and_merge(small_job(folder, model, scheme="w4a16", parallelism=writers))
        for index in reversed(range(writers)):
            assert not (folder / "out/model/config.json").exists()
            quantize(spec, index)
        assert contents(folder / "out/model") == alone


def test_a_tensor_that_is_copied_in_pieces_is_the_same_bytes(tmp_path, monkeypatch):
    model = write_tiny_model(tmp_path / "source", "qwen3_moe")
    whole = contents(write_checkpoint(tmp_path / "whole", model, **INT8).folder)
    monkeypatch.setattr(conversion, "_BYTES_COPIED_AT_ONCE", 1000)
    assert contents(write_checkpoint(tmp_path / "pieces", model, **INT8).folder) == whole


def test_a_restart_redoes_only_the_missing_files(tmp_path, model):
    spec, folder = prepare_and_merge(small_job(tmp_path, model, **INT8)), tmp_path / "out/model"
    quantize(spec)
    clean, shards = contents(folder), sorted(folder.glob("*.safetensors"))
    assert len(shards) > 3
    lost = shards.pop(2)
    lost.rename(lost.with_name(f".{lost.name}.0badf00d.partial"))  # As a killed writer leaves it.
    (folder / "config.json").unlink()
    before = [(shard.stat().st_ino, shard.stat().st_mtime_ns) for shard in shards]
    quantize(spec)
    assert [(shard.stat().st_ino, shard.stat().st_mtime_ns) for shard in shards] == before
    assert contents(folder) == clean


def test_a_failure_inside_a_file_leaves_nothing_of_it(tmp_path, model, monkeypatch):
    spec, folder = prepare_and_merge(small_job(tmp_path, model, **INT8)), tmp_path / "out/model"
    error, load = ZeroDivisionError("its own"), WeightReader.load

    def failing(self, name, rows=None):
        if name == "model.layers.1.self_attn.o_proj.weight":
            raise error
        return load(self, name, rows)

    with monkeypatch.context() as patch:
        patch.setattr(WeightReader, "load", failing)
        with pytest.raises(ZeroDivisionError) as caught:
            quantize(spec)
    assert caught.value is error
    left = without_lock(folder)
    quantize(spec)
    clean = without_lock(folder)
    assert left.items() < clean.items()
    assert "config.json" not in left
    assert any(b"layers.0.self_attn.o_proj" in content for content in left.values())
    assert not any(b"layers.1.self_attn" in content for content in left.values())


def test_another_writers_file_that_was_cut_short_is_written_again(tmp_path, model):
    spec = prepare_and_merge(small_job(tmp_path, model, parallelism=2, **INT8 | PLAIN))
    quantize(spec, 0)
    shard = min((tmp_path / "out/model").glob("*.safetensors"))
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-8])
    quantize(spec, 1)
    assert (shard.read_bytes(), shard.with_name("config.json").exists()) == (whole, True)
