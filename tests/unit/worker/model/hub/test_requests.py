"""How many requests a model on the Hub takes, against a stand-in that counts and limits them."""

import json
import random
import tracemalloc
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from quantcal_api.outcome import Cause
from quantcal_api.spec import Model, Storage
from quantcal_worker.checkpoint.compute_device import ComputeDevice
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.lookahead import map_ahead
from quantcal_worker.model.hub import spool
from quantcal_worker.model.origin import ByteRange
from quantcal_worker.model.source import SourceModel
from quantcal_worker.quantization import layout
from quantcal_worker.refinement import refiner
from quantcal_worker.stages.quantize import quantize
from tests.storage.hub import REPOSITORY, TOKEN, WINDOW_SECONDS, as_the_hub
from tests.support import families
from tests.support.jobs import contents
from tests.support.models import to_fp8_blocks, write_tiny_model
from tests.support.refining import planned
from tests.support.stored import prepare_and_merge
from tests.support.written import small_job

URI, WEIGHTS = f"hf://{REPOSITORY}", "model.safetensors"
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}


def write_moe(folder, files, **settings):
    """As published models are, it is cut into files in the middle of its layers."""
    write_tiny_model(folder, "qwen3_moe", **settings)
    tensors = load_file(folder / WEIGHTS)
    names = sorted(tensors)
    places = {n: f"part-{i * files // len(names)}.safetensors" for i, n in enumerate(names)}
    for file in set(places.values()):
        save_file({n: tensors[n] for n in names if places[n] == file}, folder / file)
    (folder / WEIGHTS).unlink()
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": places}))
    return len(names)


def shards(output):
    return {file.name: file.read_bytes() for file in output.glob("out/model/*.safetensors")}


@pytest.mark.parametrize(
    ("serves", "scheme", "settings"),
    [
        ("redirects", "fp8-dynamic", {}),
        ("ranges", "w4a16", {}),
        ("ranges", "fp8-dynamic", {"edit": to_fp8_blocks, "quantization_config": BLOCK_FP8}),
    ],
    ids=["a CDN", "a mirror, smoothed", "a mirror, from block-FP8"],
)
def test_a_moe_takes_a_few_requests_a_file(tmp_path, monkeypatch, serves, scheme, settings):
    monkeypatch.setattr(families, "EXPERTS", 16)
    monkeypatch.setattr(layout, "SHARD_BYTES", 500_000)
    tensors = write_moe(tmp_path / "source", 3, **settings)
    recipe = {"scheme": scheme, "errorFeedback": False, "clipping": False}

    def prepared(name, model, pods):
        engine = {"engine": {"device": "cuda"}}
        return prepare_and_merge(
            small_job(tmp_path / name, model, engine, parallelism=pods, **recipe)
        )

    quantize(prepared("folder", tmp_path / "source", pods=1))

    def weight_requests():
        asked = Counter(url for url in hub.requests if url.endswith(".safetensors"))
        asked -= Counter(hub.limited)
        hub.requests.clear()
        hub.limited.clear()
        return asked

    with as_the_hub(monkeypatch, tmp_path / "home", contents(tmp_path / "source")) as hub:
        hub.serves, hub.access, hub.signature_life, hub.quota = serves, "gated", 60, 20
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        spec = prepared("hub", URI, pods=2)
        # A mirror is also asked for the signature's samples: at most 6 of each of 10 matrices.
        samples = 0 if serves == "redirects" else 60
        assert weight_requests().total() <= 3 * 6 + samples
        for pod in range(2):
            quantize(spec, pod)
            assert max(weight_requests().values()) <= 8
    assert tensors > 110
    assert hub.waits
    assert min(hub.waits) >= WINDOW_SECONDS
    assert len(shards(tmp_path / "hub")) > 2
    assert shards(tmp_path / "hub") == shards(tmp_path / "folder")
    assert bool(hub.cdn_requests) == (serves == "redirects")
    assert not any(TOKEN in str(headers) for headers in hub.cdn_requests)


def test_refining_as_on_a_gpu_fetches_each_layer_from_a_mirror_once(tmp_path, monkeypatch):
    """One shard is smoothed while the last is refined, and the one before that is written."""
    monkeypatch.setattr(layout, "SHARD_BYTES", 1)
    monkeypatch.setattr(refiner, "_BYTES_AHEAD", 2**16)
    monkeypatch.setattr(ComputeDevice, "aside", staticmethod(partial(map_ahead, threads=1)))
    source = write_tiny_model(tmp_path / "source", "llama", num_hidden_layers=8)
    fill, fetched = spool._Copy._fill, []

    def counted(copy, stream):
        fetched.append(copy._ranges[0])
        fill(copy, stream)

    with as_the_hub(monkeypatch, tmp_path / "home", contents(source)) as hub:
        hub.serves = "ranges"
        spec = planned(tmp_path / "job", URI, lengths=(64,) * 4, smoothing=True)
        monkeypatch.setattr(spool._Copy, "_fill", counted)
        quantize(spec)
    # The embedding and the last norm are also read before the first layer.
    assert 8 <= len(set(fetched)) >= len(fetched) - 2


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = {"config.json": b"{}", WEIGHTS: random.Random(0).randbytes(200_000)}
    with as_the_hub(monkeypatch, tmp_path / "home", files) as hub:
        yield hub


def origin():
    return SourceModel(Model(uri=URI), Storage()).origin


@pytest.mark.parametrize("serves", ["redirects", "ranges", "whole files"])
def test_a_read_waits_for_the_rate_limits_next_window(hub, serves):
    hub.serves, opened = serves, origin()
    hub.quota = hub.used
    assert opened.read(WEIGHTS, 70_000, 150_001) == hub.files[WEIGHTS][70_000:150_001]
    assert [wait >= WINDOW_SECONDS for wait in hub.waits] == [True]


def test_the_hub_is_asked_again_only_when_a_signed_url_expires(hub):
    hub.serves, hub.signature_life, opened = "redirects", 4, origin()
    hub.requests.clear()
    assert b"".join(opened.read(WEIGHTS, n, n + 1) for n in range(10)) == hub.files[WEIGHTS][:10]
    assert len(hub.requests) == 3


def test_a_cdn_that_refuses_fresh_signatures_is_a_fault_and_not_a_missing_model(hub):
    hub.serves, hub.signature_life = "redirects", 0
    with pytest.raises(StageError) as caught:
        origin().read(WEIGHTS, 0, 8)
    assert caught.value.cause is Cause.STORAGE_FAULT


def test_a_read_goes_on_from_where_its_connection_was_lost(hub):
    hub.cuts = [1000, 0, *[10] * 8]
    assert origin().read(WEIGHTS, 5, 100_000) == hub.files[WEIGHTS][5:100_000]
    hub.cuts = [0] * 100
    with pytest.raises(StageError, match="cannot be fetched"):
        origin().read(WEIGHTS, 5, 100_000)


def test_a_file_that_is_too_short_is_never_padded(hub):
    with pytest.raises(StageError, match="ends before byte 200,001"):
        origin().read(WEIGHTS, 199_000, 200_001)


def test_scattered_tensors_take_few_requests_too(hub, monkeypatch):
    monkeypatch.setattr(spool, "_GAP_WORTH_A_REQUEST", 10)
    ranges = [ByteRange(WEIGHTS, n * n * 100, n * n * 100 + 50) for n in range(44)]
    read = origin().batch_reader([ranges])
    hub.requests.clear()
    for _, start, end in reversed(ranges):
        assert read(WEIGHTS, start + 1, end) == hub.files[WEIGHTS][start + 1 : end]
    assert len(hub.requests) == 1 + 4


def test_a_mirrors_bytes_wait_on_a_disk_and_only_three_batches_at_once(hub, tmp_path):
    size = 4 * 2**20
    hub.files[WEIGHTS] = bytes(5 * size)
    read = origin().batch_reader([ByteRange(WEIGHTS, n * size, (n + 1) * size)] for n in range(5))
    tracemalloc.start()
    try:
        assert [read(WEIGHTS, n * size, n * size + 1) for n in range(5)] == [b"\0"] * 5
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()
    held = [
        link
        for link in Path("/proc/self/fd").iterdir()
        if link.resolve().is_relative_to(tmp_path / "cache")
    ]
    assert len(held) == 3


def test_a_cache_that_cannot_hold_a_mirrors_bytes_is_named(hub, tmp_path, monkeypatch):
    read = origin().batch_reader([[ByteRange(WEIGHTS, 0, 8)]])
    (tmp_path / "file").touch()
    monkeypatch.setenv("QUANTCAL_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(StageError, match="set QUANTCAL_CACHE_DIR"):
        read(WEIGHTS, 0, 8)
