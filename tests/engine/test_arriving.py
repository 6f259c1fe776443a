"""vLLM loads a model's first files while the others are still being fetched."""

import json
import shutil
import threading
from contextlib import closing

import pytest
from safetensors.torch import load_file, save_file

from quantcal_api.outcome import Cause
from quantcal_worker.calibration.rank import Rank
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.arriving import arriving_model
from quantcal_worker.stages.prepare import prepare
from tests.support.jobs import load_spec, write_job
from tests.support.models import write_tiny_model

FILES = [f"model-{n}.safetensors" for n in (1, 2, 3)]


def write_in_three_files(folder, **config):
    """The head is in the last file. `config` changes what config.json says of these weights."""
    write_tiny_model(folder, "llama", tie_word_embeddings=False)
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: FILES[2 if "lm_head" in name else ".layers.1." in name] for name in tensors}
    for file in FILES:
        save_file({n: t for n, t in tensors.items() if places[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    stated = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(stated))
    return tensors


@pytest.fixture
def load(tmp_path, rows, monkeypatch):
    from vllm.model_executor.model_loader import default_loader

    source, copy = tmp_path / "source", tmp_path / "copy"
    is_loading, real = threading.Event(), default_loader.safetensors_weights_iterator

    def watched(files, *arguments, **named):
        yield from real(files, *arguments, **named)
        is_loading.set()

    monkeypatch.setattr(default_loader, "safetensors_weights_iterator", watched)

    def run(late=(), error=None):
        """Returns the engine's weights. The `late` files come once vLLM has loaded others."""

        def fetch(name):
            if name in late:
                assert is_loading.wait(120)
                if error:
                    raise error
            shutil.copy(source / name, copy / f".{name}")
            (copy / f".{name}").rename(copy / name)

        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.safetensors"))
        rank = Rank(prepare(load_spec(write_job(tmp_path, source, rows))))
        with arriving_model(copy, FILES, fetch) as model:
            rank.load(model, spans_bundles=False)
        with closing(rank.replica) as replica:
            return replica.llm.apply_model(lambda model: model.state_dict())[0], model.first

    return run


@pytest.mark.parametrize(
    ("config", "late", "first"),
    [
        ({}, FILES[1:], []),
        # vLLM unties the head only if it finds one in a header, before it loads anything.
        ({"tie_word_embeddings": True}, FILES[1:2], FILES[2:]),
        ({"dtype": None}, [], FILES),
    ],
    ids=["plain", "tied in name only", "no dtype"],
)
def test_the_engine_holds_the_weights_of_every_file(tmp_path, load, config, late, first):
    stored = write_in_three_files(tmp_path / "source", **config)
    loaded, waited_for = load(late)
    assert waited_for == first
    for name in ("lm_head.weight", *(f"model.layers.{n}.mlp.down_proj.weight" for n in (0, 1))):
        assert loaded[name][: len(stored[name])].equal(stored[name].float()), name


def test_a_fetch_that_fails_ends_the_load_with_its_own_error(tmp_path, load):
    write_in_three_files(tmp_path / "source")
    denied = StageError(Cause.STORAGE_DENIED, "the token has expired")
    with pytest.raises(StageError) as caught:
        load(FILES[2:], denied)
    assert caught.value is denied
