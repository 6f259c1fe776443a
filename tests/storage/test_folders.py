"""Every back end behaves as one."""

import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from quantcal_api.outcome import Cause
from quantcal_api.spec import Model
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.source import SourceModel
from quantcal_worker.storage import Folder, backend
from tests.storage import gcs

ODD = ["a b", "run#1", "100%", "%20", "a+b", "é模型", "q?x=1&y", "[a]~*"]
SMALLEST_PART = 5 * 2**20


def test_odd_names_are_stored_and_listed_as_they_are_written(anywhere):
    for name in ODD:
        folder = anywhere.open(name)
        folder.write(name, name.encode())
        assert anywhere.peek(f"{name}/{name}") == name.encode()
        assert list(folder.files()) == list(folder.files(recursive=True)) == [name]
        assert folder.read(name) == name.encode()
    root = anywhere.open()
    assert sorted(root.files(recursive=True)) == sorted(f"{name}/{name}" for name in ODD)
    root.delete(f"{name}/{name}" for name in ODD)
    assert root.files(recursive=True) == {}


def test_of_racing_creates_one_wins_and_all_learn_which(anywhere):
    folder = anywhere.open("out")
    with ThreadPoolExecutor(2) as pool:
        answers = set(pool.map(lambda content: folder.create("claim", content), [b"a", b"b"]))
    assert answers == {anywhere.peek("out/claim")}


def test_a_listing_holds_only_what_is_in_the_folder(anywhere):
    root = anywhere.open()
    for name in ("m/a", "m/empty", "m/.claim", "m/deep/er/b", "m/.git/HEAD", "m2/c"):
        root.write(name, b"" if "empty" in name else b"12")
    folder = root / "m"
    assert sorted(folder.files()) == [".claim", "a", "empty"]
    sizes = {name: file.size for name, file in folder.files(recursive=True).items()}
    assert sizes == {".claim": 2, "a": 2, "empty": 0, "deep/er/b": 2}
    assert folder.files()["a"] == folder.files(recursive=True)["a"]
    assert (root / "absent").files(recursive=True) == {}


def test_the_marks_that_a_console_makes_for_folders_are_no_files(s3, minio_server, bucket):
    for key in ("m/", "m/full/", "m/full/a", "m/hollow/"):
        assert minio_server.request("PUT", f"/{bucket}/{key}")[0] == 200
    assert list(s3.open("m").files(recursive=True)) == ["full/a"]
    assert s3.open("m").files() == {}


@pytest.mark.parametrize(("service", "page"), [("s3", 1000), ("gs", gcs.PAGE), ("az", 20)])
def test_a_listing_goes_past_one_page(request, monkeypatch, service, page):
    place = request.getfixturevalue(service)
    if service == "az":  # Its pages hold 5,000. What follows a signature is sent along.
        sas = request.getfixturevalue("azurite_server").sas
        monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
        monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", f"{sas}&maxresults={page}")
    folder, names = place.open("many"), [f"{n:04}" for n in range(page + 5)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: folder.write(name, b"x"), names))
    assert sorted(folder.files()) == sorted(folder.files(recursive=True)) == names


def test_a_stream_of_several_parts_is_read_back_whole_and_by_range(anywhere, monkeypatch):
    monkeypatch.setattr(backend, "REQUEST_BYTES", SMALLEST_PART)
    content = random.Random(0).randbytes(2 * SMALLEST_PART + 7)
    folder = anywhere.open()
    # No piece is as large as a part must be.
    folder.write_stream("a#1", (content[n : n + 999_999] for n in range(0, len(content), 999_999)))
    assert anywhere.peek("a#1") == folder.read("a#1") == content
    start, end = SMALLEST_PART - 3, 2 * SMALLEST_PART + 5
    assert folder.read_range("a#1", start, end) == content[start:end]
    with pytest.raises(StageError, match="ends before byte"):
        folder.read_range("a#1", end, end + 9)


def test_a_stream_may_be_empty(anywhere):
    anywhere.open().write_stream("empty", [])
    assert anywhere.peek("empty") == anywhere.open().read("empty") == b""


def test_a_stream_that_fails_leaves_no_file(anywhere):
    def breaking():
        yield b"half"
        raise KeyError("its own")

    with pytest.raises(KeyError, match="its own"):
        anywhere.open().write_stream("file", breaking())
    assert anywhere.open().files() == {}


def test_a_file_that_is_replaced_has_a_new_version_and_fails_its_reader(anywhere, monkeypatch):
    folder = anywhere.open()
    folder.write("file", b"0123456789")
    before = folder.files()["file"].version
    with monkeypatch.context() as patch:
        patch.setattr(backend, "REQUEST_BYTES", 4)
        pieces = folder.stream("file")
        assert next(pieces) == b"0123"
    folder.write("file", b"abcdefghij")  # GCS makes this one wait for a second.
    assert folder.files()["file"].version != before
    with pytest.raises(StageError) as caught:
        next(pieces)
    assert caught.value.cause is Cause.STORAGE_FAULT


def test_a_small_file_that_is_replaced_as_its_read_begins_is_read_whole(store):
    folder = store.open()
    folder.write("lock", b"old")
    client = folder.backend._store

    def head(key):
        found = client.head(key)
        folder.write("lock", b"newer")
        return found

    folder.backend._store = SimpleNamespace(head=head, get=client.get)
    assert folder.read("lock") == b"newer"


def test_a_missing_file_cannot_be_read_and_can_be_deleted(anywhere):
    with pytest.raises(FileNotFoundError):
        anywhere.open().read("absent")
    anywhere.open().delete(["absent"])


def test_a_model_is_planned_from_a_bucket_and_fetched_once(store, tiny_model):
    for file in tiny_model.iterdir():
        store.open("my model#1").write(file.name, file.read_bytes())
    source = SourceModel(Model(uri=f"{store.uri}/my model#1"), store.settings)
    assert "model.norm.weight" in source.tensors
    copy = source.fetch(weights=True) / "model.safetensors"
    assert copy.read_bytes() == (tiny_model / copy.name).read_bytes()
    store.open("my model#1").delete([copy.name])
    assert source.fetch(weights=True) == copy.parent


@pytest.mark.parametrize(
    ("service", "spelling"),
    [
        ("s3", "s3a://{}//a/"),
        ("gs", "gcs://{}/a"),
        ("az", "abfss://{}@tests.dfs.core.windows.net/a"),
        ("az", "wasbs://{}@tests.blob.core.windows.net/a"),
    ],
)
def test_other_tools_spellings_name_the_same_folder(request, bucket, service, spelling):
    place = request.getfixturevalue(service)
    folder = Folder.open(spelling.format(bucket), place.settings)
    folder.write("file", b"x")
    assert place.peek("a/file") == b"x"
    assert folder.is_within(place.open())
    assert not place.open("ab").is_within(folder)
