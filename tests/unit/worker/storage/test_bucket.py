"""The real S3 client against a stand-in that misbehaves. Real servers are in the storage tier."""

import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from quantcal_api.locations import RETRY_SECONDS_VARIABLE
from quantcal_api.outcome import Cause
from quantcal_api.spec import Storage
from quantcal_worker import storage
from quantcal_worker.common.errors import StageError
from quantcal_worker.storage import backend, connection
from tests.support.loopback import serving, switched_off
from tests.unit.worker.object_store import CONTENT, Agreeable
from tests.unit.worker.storage.streams import breaking


def bucket(monkeypatch, endpoint, retry_seconds, path="bucket/folder"):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv(RETRY_SECONDS_VARIABLE, retry_seconds)
    return storage.Folder.open(f"s3://{path}", Storage(endpoint=endpoint))


def test_every_kind_of_request_rides_out_refused_connections(monkeypatch):
    with switched_off(Agreeable) as (endpoint, switch_on), ThreadPoolExecutor(8) as pool:
        folder = bucket(monkeypatch, endpoint, "120")
        requests = [
            pool.submit(folder.read, "head-then-get"),
            pool.submit(folder.read_range, "get", 0, len(CONTENT)),
            pool.submit(folder.create, "new", CONTENT),
            pool.submit(folder.files),
            pool.submit(folder.write, "put", CONTENT),
            pool.submit(folder.write, "multipart", bytes(6 * 2**20)),
        ]
        time.sleep(0.3)
        switch_on()
        assert [each.result() for each in requests] == [*[CONTENT] * 3, {}, None, None]


def test_the_variable_decides_when_a_request_is_given_up(monkeypatch):
    with switched_off() as (endpoint, _), pytest.raises(StageError) as caught:
        bucket(monkeypatch, endpoint, "0").files()
    assert caught.value.cause is Cause.STORAGE_FAULT
    assert "retries" not in caught.value.message
    with pytest.raises(StageError, match="takes whole seconds"):
        bucket(monkeypatch, endpoint, "2m")


def test_a_stream_that_fails_completes_no_upload_and_keeps_its_error(monkeypatch):
    requests, error = [], ValueError("its own")

    class Recording(Agreeable):
        def respond(self):
            requests.append((self.command, self.path.partition("?")[2].partition("=")[0]))
            return super().respond()

    monkeypatch.setattr(backend, "REQUEST_BYTES", 4)
    with serving(Recording) as endpoint:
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
    with serving(Agreeable) as endpoint:
        folder = bucket(monkeypatch, endpoint, "0")
        read = []
        folder.write_stream("copy", (read.append(folder.read("file")) or b"x" for _ in range(2)))

    assert read == [CONTENT, CONTENT]


def test_a_request_is_not_retried_for_longer_than_its_signature_holds(monkeypatch):
    statuses = [503, 503]

    class Recovering(Agreeable):
        def respond(self):
            return (statuses.pop(), b"") if statuses else super().respond()

    with serving(Recovering) as endpoint:
        folder = bucket(monkeypatch, endpoint, "600")
        assert folder.files() == {}
    assert folder.backend.connection.retry_seconds < 300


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

    with serving(Deep) as endpoint:
        assert list(bucket(monkeypatch, endpoint, "0").files(recursive=True)) == ["a/f", "b/f"]
    assert ["delimiter" in path for path in requests] == [False]


@pytest.mark.parametrize(
    ("style", "url"),
    [("True", "{name}.localhost:{port}/file"), ("false", "localhost:{port}/{name}/file")],
)
def test_each_bucket_is_named_in_its_requests(monkeypatch, style, url):
    requests = []

    class Proxy(Agreeable):
        def respond(self):
            requests.append(self.headers["Host"] + urlsplit(self.path).path)
            return super().respond()

    monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", style)
    with serving(Proxy) as proxy:
        # As a proxy, the stand-in sees whole URLs, and no name has to be resolved.
        options = {"proxy_url": proxy, "allow_http": True}
        monkeypatch.setattr(connection, "_options", lambda *_: options)
        port, names = urlsplit(proxy).port, ("models", "outputs")
        for name in names:
            bucket(monkeypatch, f"http://localhost:{port}", "0", name).write("file", CONTENT)
    assert requests == [url.format(name=name, port=port) for name in names]


def test_an_ip_address_cannot_be_virtual_hosted(monkeypatch):
    monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
    with pytest.raises(StageError, match="is an IP address"):
        bucket(monkeypatch, "http://127.0.0.1:9", "0")
