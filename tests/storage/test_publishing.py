"""Whole jobs whose output is in a bucket. Only their engines are stood in for."""

import pytest

from quantcal_worker.common.errors import StageError
from quantcal_worker.stages import verify as verify_stage
from quantcal_worker.stages.check import check
from quantcal_worker.stages.pipeline import run
from quantcal_worker.stages.publish import publish
from quantcal_worker.storage import bucket as bucket_module
from quantcal_worker.storage.bucket import Bucket
from tests.support.injected import LOOSE, Engines
from tests.support.jobs import LENGTHS, load_spec, write_job
from tests.support.killing import (
    kill_at_each_step,
    visible,
)
from tests.support.models import write_tiny_model
from tests.support.rows import write_token_rows

SHARD = "model/model-00001-of-00001.safetensors"


@pytest.fixture
def engines(monkeypatch):
    return Engines(monkeypatch)


@pytest.fixture
def spec(s3, engines, tmp_path):
    model = write_tiny_model(tmp_path / "source", "qwen3")
    rows = write_token_rows(tmp_path / "rows.jsonl", LENGTHS)

    def make(scheme, samples, limits=LOOSE):
        sections = {
            "dataset": {"samples": samples},
            "quantization": {"scheme": scheme, "errorFeedback": False},
            "verification": limits,
            "output": {"uri": s3.uri, "overwrite": True},
        }
        return load_spec(write_job(tmp_path, model, rows, **sections)).replace(storage=s3.settings)

    return make


@pytest.mark.parametrize("service", ["s3", "az", "pvc"])
@pytest.mark.parametrize("largest_copy", [0, 100])
def test_a_move_replaces_the_target_and_a_probe_leaves_nothing(
    request, monkeypatch, service, largest_copy
):
    monkeypatch.setattr(bucket_module, "_LARGEST_S3_COPY", largest_copy)
    place = request.getfixturevalue(service)
    root = place.open()
    (root / "new").write("a b/c#1", b"new")
    (root / "old").write("a b/c#1", b"older")
    (root / "new").move("a b/c#1", root / "old")
    root.check_writable()
    assert {name: root.read(name) for name in root.files(recursive=True)} == {"old/a b/c#1": b"new"}


def test_plan_refuses_a_public_bucket_that_it_cannot_write(spec, s3, monkeypatch):
    for name in s3.credentials:
        monkeypatch.delenv(name)
    with pytest.raises(StageError, match="cannot be written") as caught:
        check(spec("fp8-static", 4))
    assert caught.value.cause == "StorageDenied"


def test_a_kill_at_each_step_leaves_one_checkpoint_or_none(spec, s3, monkeypatch):
    root, published = s3.open(), []
    run(spec("fp8-static", 4))
    old = visible(root)
    with pytest.raises(StageError, match="maxKl"):
        run(spec("fp8-dynamic", 3, {"maxKl": 0.001}))
    assert visible(root) == old
    with monkeypatch.context() as patch:
        patch.setattr(verify_stage, "publish", lambda *arguments: published.extend(arguments))
        run(spec("fp8-dynamic", 3))
    ready = {name: root.read(name) for name in root.files(recursive=True)}
    publish(*published)
    new = visible(root)
    assert new[SHARD] != old[SHARD]
    assert not [name for name in root.files(recursive=True) if "/units/" in name or "next/" in name]

    def restore():
        present = root.files(recursive=True)
        root.delete(present.keys() - ready.keys())
        for name, content in ready.items():
            if name not in present or root.read(name) != content:
                root.write(name, content)

    kill_at_each_step(monkeypatch, Bucket, published, restore, lambda: visible(root), old, new)


def test_a_damaged_file_is_found_on_its_way_to_the_engine_and_written_again(spec, s3, engines):
    root = s3.open()
    engines.raises = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        run(spec("fp8-static", 4))
    sound = root.read(SHARD)
    root.write(SHARD, sound[:-4000] + bytes(4000))
    run(spec("fp8-static", 4))
    assert (s3.peek(SHARD), b"quantization_config" in s3.peek("model/config.json")) == (sound, True)
