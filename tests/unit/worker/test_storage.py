import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantcal_api.locations import RETRY_SECONDS_VARIABLE
from quantcal_api.outcome import Cause
from quantcal_api.spec import Storage
from quantcal_worker import storage
from quantcal_worker.errors import StageError
from quantcal_worker.storage import address, backend, credentials, patience
from tests.support.object_store import CONTENT, Agreeable, object_store


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "REQUEST_BYTES", 4)
    (tmp_path / "digits").write_bytes(b"0123456789")
    return storage.Folder.open(str(tmp_path), Storage())


def test_a_file_is_read_in_bounded_requests(folder):
    assert list(folder.stream("digits")) == [b"0123", b"4567", b"89"]
    assert bytes(folder.read_range("digits", 1, 10)) == b"123456789"
    assert bytes(folder.read_range("digits", 3, 3)) == b""


def test_a_file_that_is_replaced_while_it_is_read_is_a_fault(folder):
    pieces = folder.stream("digits")
    next(pieces)
    folder.write("digits", b"abcdefghijk")
    with pytest.raises(StageError) as caught:
        next(pieces)
    assert caught.value.cause.exit_code == 1


def test_only_the_first_create_wins(folder):
    assert folder.create("claim", b"first") == b"first"
    assert folder.create("claim", b"second") == b"first"


def test_a_listing_skips_the_folders_that_a_volume_or_a_tool_adds(folder):
    for name in ("lost+found/1", ".git/HEAD", "a b/c#d/é%20.txt"):
        folder.write(name, b"")
    assert sorted(folder.files(recursive=True)) == ["a b/c#d/é%20.txt", "digits"]


def bucket(monkeypatch, endpoint, retry_seconds):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv(RETRY_SECONDS_VARIABLE, retry_seconds)
    return storage.Folder.open("s3://bucket/folder", Storage(endpoint=endpoint))


def ride_out(monkeypatch, outage):
    with object_store() as (endpoint, switch_on), ThreadPoolExecutor(8) as pool:
        folder = bucket(monkeypatch, endpoint, "120")
        requests = [
            pool.submit(folder.read, "head-then-get"),
            pool.submit(folder.read_range, "get", 0, len(CONTENT)),
            pool.submit(folder.create, "new", CONTENT),
            pool.submit(folder.files),
            pool.submit(folder.write, "put", CONTENT),
            pool.submit(folder.write, "multipart", bytes(6 * 2**20)),
        ]
        time.sleep(outage)
        switch_on()
        assert [each.result() for each in requests] == [*[CONTENT] * 3, {}, None, None]


def test_every_kind_of_request_rides_out_refused_connections(monkeypatch):
    ride_out(monkeypatch, 0.3)


def test_the_variable_decides_when_a_request_is_given_up(monkeypatch):
    with object_store() as (endpoint, _), pytest.raises(StageError) as caught:
        bucket(monkeypatch, endpoint, "0").files()
    assert caught.value.cause is Cause.STORAGE_FAULT
    assert "retries" not in caught.value.message
    with pytest.raises(StageError, match="takes 0 to 86400 seconds"):
        bucket(monkeypatch, endpoint, "2m")


def breaking(error, *pieces):
    yield from pieces
    raise error


def test_a_stream_is_stored_whole(folder):
    folder.write_stream("a/b", iter([b"012345", b"", memoryview(b"6789")]))
    assert folder.read("a/b") == b"0123456789"


@pytest.mark.parametrize("error", [ValueError("its own"), FileNotFoundError("a source file")])
@pytest.mark.parametrize("name", ["new", "digits"])
def test_a_stream_that_fails_changes_nothing_and_keeps_its_error(folder, tmp_path, name, error):
    with pytest.raises(type(error)) as caught:
        folder.write_stream(name, breaking(error, b"abcdef"))
    assert caught.value is error
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [
        ("digits", b"0123456789")
    ]


def test_a_stream_that_fails_completes_no_upload_and_keeps_its_error(monkeypatch):
    requests, error = [], ValueError("its own")

    class Recording(Agreeable):
        def respond(self):
            requests.append((self.command, self.path.partition("?")[2].partition("=")[0]))
            return super().respond()

    monkeypatch.setattr(backend, "REQUEST_BYTES", 4)
    with object_store(Recording) as (endpoint, switch_on):
        switch_on()
        folder = bucket(monkeypatch, endpoint, "0")
        with pytest.raises(ValueError, match="its own") as caught:
            folder.write_stream("file", breaking(error, b"0123456789"))
        assert caught.value is error
        assert ("POST", "uploadId") not in requests
        assert ("PUT", "") not in requests
        assert ("DELETE", "uploadId") in requests
        folder.write_stream("file", [b"0123456789"])
        assert ("POST", "uploadId") in requests


def test_a_stream_may_itself_read_from_the_object_store(monkeypatch):
    with object_store(Agreeable) as (endpoint, switch_on):
        switch_on()
        folder = bucket(monkeypatch, endpoint, "0")
        read = []
        folder.write_stream("copy", (read.append(folder.read("file")) or b"x" for _ in range(2)))

    assert read == [CONTENT, CONTENT]


def test_a_long_wait_signs_the_request_anew(monkeypatch):
    statuses = [503, 503]

    class Recovering(Agreeable):
        def respond(self):
            return (statuses.pop(), b"") if statuses else super().respond()

    monkeypatch.setattr(patience, "SIGNATURE_SECONDS", 0)
    with object_store(Recovering) as (endpoint, switch_on):
        switch_on()
        assert bucket(monkeypatch, endpoint, "600").files() == {}


def test_a_tree_of_folders_is_listed_in_one_request(monkeypatch):
    requests = []
    entry = (
        "<Contents><Key>folder/{}/f</Key><Size>1</Size><LastModified>{}</LastModified></Contents>"
    )

    class Deep(Agreeable):
        def respond(self):
            requests.append(self.path)
            entries = "".join(entry.format(name, "2025-01-01T00:00:00Z") for name in "ab")
            return 200, f"<ListBucketResult>{entries}</ListBucketResult>".encode()

    with object_store(Deep) as (endpoint, switch_on):
        switch_on()
        assert list(bucket(monkeypatch, endpoint, "0").files(recursive=True)) == ["a/f", "b/f"]
    assert ["delimiter" in path for path in requests] == [False]


def test_a_volume_without_hard_links_still_lets_only_one_create_win(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    assert [folder.create("claim", content) for content in (b"a", b"b")] == [b"a", b"a"]


def test_a_listing_follows_links_but_not_in_circles(folder, tmp_path):
    for link, target in {"copy": "digits", "broken": "absent", "circle": "."}.items():
        (tmp_path / link).symlink_to(target)
    assert sorted(folder.files(recursive=True)) == ["copy", "digits"]


@pytest.mark.parametrize(
    ("uri", "words"),
    [
        ("pvc://data/../other", "without `..`"),
        ("pvc://data/a/../../other", "without `..`"),
        ("pvc://../etc", "without `..`"),
        ("pvc://./other", "the claim is not mounted"),
        ("s3://minio:9000/bucket", "storage.endpoint"),
        ("s3:///path", "write s3://BUCKET/PATH"),
        ("file://models/a", "three slashes"),
        ("https://huggingface.co/Qwen/Qwen3-8B/tree/main", "write hf://Qwen/Qwen3-8B"),
        ("https://hf.co/datasets/a/b/blob/main/c.csv", "write hf://datasets/a/b/c.csv"),
        ("https://eu-west-1.console.aws.amazon.com/s3/buckets/b?prefix=m%2Fa", "write s3://b/m/a"),
        ("https://b.s3.eu-west-1.amazonaws.com/my%20model", "write s3://b/my model"),
        ("https://console.cloud.google.com/storage/browser/b/m;tab=objects", "write gs://b/m"),
        ("https://me.blob.core.windows.net/c/m", "write az://c@me.blob.core.windows.net/m"),
        ("https://example.com/rows.jsonl", "download it"),
        ("https://[", "download it"),
    ],
)
def test_a_uri_that_cannot_be_used_gets_advice(tmp_path, monkeypatch, uri, words):
    (tmp_path / "data").mkdir()
    monkeypatch.setenv("QUANTCAL_CLAIMS_DIR", str(tmp_path))
    with pytest.raises(StageError) as caught:
        address.parse(uri)
    assert words in caught.value.message
    assert caught.value.cause is Cause.INVALID_SPEC


def test_a_file_uri_is_a_local_path(folder, tmp_path):
    folder.write("a b/c", b"x")
    assert storage.Folder.open((tmp_path / "a b").as_uri(), Storage()).read("c") == b"x"


@pytest.mark.parametrize(
    ("service", "variable", "firmware", "custom_endpoint", "asks"),
    [
        ("s3", "AWS_REGION", {"sys_vendor": "LENOVO"}, False, False),
        ("s3", "AWS_WEB_IDENTITY_TOKEN_FILE", {}, True, True),
        ("s3", "AWS_REGION", {"sys_vendor": "Amazon EC2"}, True, True),
        ("s3", "KUBERNETES_SERVICE_HOST", {}, True, False),
        ("gs", "KUBERNETES_SERVICE_HOST", {}, False, True),
        ("gs", "USER", {"product_name": "Google Compute Engine"}, False, True),
        ("gs", "USER", {"sys_vendor": "Amazon EC2"}, False, False),
        ("az", "AZURE_CLIENT_ID", {}, False, True),
        ("az", "USER", {"sys_vendor": "Microsoft Corporation"}, False, False),
    ],
)
def test_an_identity_is_sought_only_where_there_may_be_one(
    tmp_path, monkeypatch, service, variable, firmware, custom_endpoint, asks
):
    for name, text in firmware.items():
        (tmp_path / name).write_text(text)
    with monkeypatch.context() as patch:
        patch.setattr(credentials, "_FIRMWARE", tmp_path)
        patch.setattr(os, "environ", {"HOME": str(tmp_path), variable: "set"})
        assert credentials.may_have_credentials(service, custom_endpoint=custom_endpoint) is asks
