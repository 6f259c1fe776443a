"""Models on the Hub: revisions, tokens, and a cache that stands in for it."""

import errno
from functools import partial
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from quantcal_api.outcome import Cause
from quantcal_api.spec import Model, Storage
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.source import SourceModel
from quantcal_worker.planning.model_checks import _check_all_files_are_known
from tests.storage.hub import COMMIT, OTHER_COMMIT, REPOSITORY, TOKEN, point_client_at, stand_in
from tests.support.loopback import switched_off
from tests.support.skipping import skip_unless_ci

URI = f"hf://{REPOSITORY}"
WEIGHTS = "model.safetensors"


@pytest.fixture
def waits(monkeypatch):
    """The seconds for which the Hub's client would have slept."""
    waits = []
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=waits.append))
    return waits


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    return partial(point_client_at, monkeypatch, tmp_path / "home")


@pytest.fixture
def hub(tiny_model, point_at, waits):
    files = {file.name: file.read_bytes() for file in tiny_model.iterdir()}
    with stand_in(files | {"README.md": b"read me", "docs/a b#1%+é.txt": b"odd"}) as hub:
        point_at(hub.endpoint)
        yield hub


@pytest.fixture(params=["offline", "unreachable", "failing"])
def cut_off(request, hub, point_at, monkeypatch):
    """Call it to lose the Hub. It returns the cause of an error that follows from that."""
    with switched_off() as (refusing, _):

        def cut_off():
            if request.param == "offline":
                monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
                return Cause.INVALID_MODEL
            if request.param == "unreachable":
                point_at(refusing)
            hub.troubles = [503] * 1000
            return Cause.STORAGE_FAULT

        yield cut_off


def source(uri=URI, **fields):
    return SourceModel(Model(uri=uri, **fields), Storage())


def facts(model):
    """All that a plan takes from a model."""
    return model.origin.commit, model.config, model.weight_files, model.tensors


def refusal(action):
    with pytest.raises(StageError) as caught:
        action()
    return caught.value


def test_every_page_is_listed_and_planning_fetches_no_weights(hub, tmp_path):
    model = source()
    assert {n: f.size for n, f in model.origin.files.items()} == {
        name: len(content) for name, content in hub.files.items()
    }
    assert "model.norm.weight" in model.tensors
    assert (model.fetch(weights=False) / "docs/a b#1%+é.txt").read_bytes() == b"odd"
    assert not list((tmp_path / "cache").rglob(WEIGHTS))


def test_a_revision_is_resolved_to_its_commit(hub):
    hub.branches["refs/pr/1"] = OTHER_COMMIT
    assert source().origin.commit == COMMIT
    assert source(revision="refs/pr/1").origin.commit == OTHER_COMMIT
    assert source(f"{URI}@refs%2Fpr%2F1").origin.commit == OTHER_COMMIT
    assert "no such revision: v9" in refusal(lambda: source(revision="v9")).message
    assert "keep one" in refusal(lambda: source(f"{URI}@main", revision="v9")).message


def test_a_branch_that_has_moved_is_followed_past_the_cache(hub):
    source().fetch(weights=True)
    hub.branches["main"] = OTHER_COMMIT
    assert source().origin.commit == OTHER_COMMIT


@pytest.mark.parametrize(
    ("access", "token", "words"),
    [
        ("private", None, "set HF_TOKEN if it is private"),
        ("private", "hf_another", "that HF_TOKEN is valid"),
        ("gated", None, "is gated: accept its terms"),
        ("gated", "hf_another", "as the owner of the token"),
    ],
)
def test_a_closed_model_needs_the_right_token(hub, monkeypatch, access, token, words):
    hub.access = access
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    error = refusal(lambda: source().config)
    assert words in error.message
    assert error.cause is Cause.INVALID_MODEL
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert source().tensors
    assert (source().fetch(weights=True) / WEIGHTS).read_bytes() == hub.files[WEIGHTS]


def test_every_kind_of_request_waits_as_long_as_a_rate_limit_asks(hub, waits):
    hub.troubles = [429, 429]
    model = source()
    hub.troubles = [429]
    assert model.tensors
    assert [wait >= 30 for wait in waits] == [True] * 3
    hub.troubles = [429] * 4
    assert (model.fetch(weights=True) / WEIGHTS).exists()


def test_later_stages_ask_the_hub_nothing_and_leave_the_claim_alone(hub, pvc, tmp_path):
    planned = source(cache_claim="data")
    planned.fetch(weights=True)
    before = {path: path.lstat().st_mtime_ns for path in (tmp_path / "claims").rglob("*")}
    hub.requests.clear()
    later = source(cache_claim="data", revision=planned.origin.commit)
    assert facts(later) == facts(planned)
    assert later.fetch(weights=True).is_relative_to(tmp_path / "claims/data")
    assert hub.requests == []
    assert before == {path: path.lstat().st_mtime_ns for path in (tmp_path / "claims").rglob("*")}


def test_a_cached_model_is_the_same_without_the_hub(cut_off, waits):
    online = source()
    # As `quantcal run` does it: the stage that fetches knows only the commit.
    folder = source(revision=online.origin.commit).fetch(weights=True)
    cut_off()
    assert facts(source()) == facts(online)
    assert source().non_weight_files == online.non_weight_files
    assert source().fetch(weights=True) == folder
    assert waits == []


def test_what_another_tool_left_in_the_users_cache_is_enough(cut_off, tmp_path):
    online = facts(source())
    for name in ("config.json", WEIGHTS):  # As transformers does, with no README.
        huggingface_hub.hf_hub_download(REPOSITORY, name)
    cut_off()
    for revision in (None, COMMIT):
        assert facts(source(revision=revision)) == online
        assert source(revision=revision).fetch(weights=True).is_relative_to(tmp_path / "home")


def test_an_outage_never_costs_a_checkpoint_the_files_that_the_cache_lacks(cut_off):
    for name in ("config.json", WEIGHTS):
        huggingface_hub.hf_hub_download(REPOSITORY, name)
    if cut_off() is Cause.STORAGE_FAULT:
        assert refusal(lambda: _check_all_files_are_known(source())).cause is Cause.STORAGE_FAULT
    else:
        assert _check_all_files_are_known(source()) is None


@pytest.mark.parametrize("cached", ["nothing", "its config", "all but its weights"])
def test_a_model_that_is_not_cached_says_so(cut_off, cached):
    if cached != "nothing":
        model = source()
    if cached == "all but its weights":
        model.fetch(weights=False)
    cause = cut_off()
    error = refusal(lambda: source().tensors)
    assert f"of {URI} is not in the cache" in error.message
    assert ("HF_HUB_OFFLINE" in error.message) == (cause is Cause.INVALID_MODEL)
    assert error.cause is cause


def test_a_read_only_cache_that_lacks_a_file_is_final(hub, monkeypatch):
    def read_only(path, **_):
        raise OSError(errno.EROFS, "Read-only file system", path)

    model = source()
    monkeypatch.setattr("os.makedirs", read_only)
    error = refusal(lambda: model.fetch(weights=True))
    assert "quantcal prepare" in error.message
    assert error.cause is Cause.STORAGE_DENIED


def test_an_untrusted_mirror_is_final_at_once(point_at, minio_server, waits):
    point_at(minio_server.endpoint)
    error = refusal(source)
    assert "storage.caBundle" in error.message
    assert (error.cause, waits) == (Cause.INVALID_SPEC, [])


def test_a_real_model_is_the_same_offline(monkeypatch):
    """In the user's own cache, which the demo fills too."""
    monkeypatch.delenv("QUANTCAL_CACHE_DIR")
    uri = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        online = source(uri)
        online.fetch(weights=True)
    except StageError as error:
        skip_unless_ci(f"the Hub cannot be reached: {error}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert facts(source(uri)) == facts(online)
    assert len(online.tensors) == 272
