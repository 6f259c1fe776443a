import json
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import pytest
from huggingface_hub import close_session

from quantcal_api.spec import Storage
from quantcal_worker.storage import Folder, credentials
from tests.storage import azurite, gcs, minio
from tests.storage.model import write_bare_model


@pytest.fixture(autouse=True)
def _a_laptop(tmp_path, monkeypatch):
    """With no credentials and no cloud, whatever the machine that runs the tests has."""
    theirs = ("AWS_", "AZURE_", "GOOGLE_", "GCE_", "KUBERNETES_", "IDENTITY_", "SERVICE_ACCOUNT")
    for name in [name for name in os.environ if name.startswith((*theirs, "QUANTCAL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("QUANTCAL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(credentials, "_FIRMWARE", tmp_path / "firmware")
    with mock.patch.dict(os.environ):  # A CA bundle is trusted through SSL_CERT_FILE.
        yield
    close_session()


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    with minio.minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def azurite_server(tmp_path_factory):
    with azurite.azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture(scope="session")
def gcs_endpoint(minio_server):
    with gcs.gcs(minio_server) as endpoint:
        yield endpoint


@dataclass(frozen=True)
class Place:
    """An empty bucket, claim or folder, whose credentials are in the environment."""

    uri: str
    peek: Callable[[str], bytes]
    """Reads a file without the code under test."""
    settings: Storage
    credentials: tuple[str, ...] = ()

    def open(self, path=""):
        return Folder.open(f"{self.uri}/{path}", self.settings)


@pytest.fixture
def bucket(request):
    """A test with `public` in its name gets one that anybody may read."""
    kind = "public" if "public" in request.node.name else "private"
    return f"{kind}-{uuid.uuid4().hex[:8]}"


def _in_minio(server, bucket):
    assert server.request("PUT", f"/{bucket}")[0] == 200
    if bucket.startswith("public"):
        rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
        rule["Resource"] = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]}).encode()
        assert server.request("PUT", f"/{bucket}", [("policy", "")], policy)[0] == 204
    return lambda name: server.request("GET", f"/{bucket}/{name}")[2]


@pytest.fixture
def s3(minio_server, bucket, monkeypatch):
    keys = {"AWS_ACCESS_KEY_ID": minio.KEY_ID, "AWS_SECRET_ACCESS_KEY": minio.SECRET}
    for name, value in keys.items():
        monkeypatch.setenv(name, value)
    settings = Storage(endpoint=minio_server.endpoint, ca_bundle=minio_server.ca_file.read_text())
    return Place(f"s3://{bucket}", _in_minio(minio_server, bucket), settings, tuple(keys))


@pytest.fixture
def gs(minio_server, gcs_endpoint, bucket, monkeypatch):
    monkeypatch.setenv("GOOGLE_BASE_URL", gcs_endpoint)
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", gcs.TOKEN)
    peek = _in_minio(minio_server, bucket)
    return Place(f"gs://{bucket}", peek, Storage(), ("GOOGLE_BEARER_TOKEN",))


@pytest.fixture
def az(azurite_server, bucket, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", azurite_server.endpoint)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", azurite.ACCOUNT)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", azurite.KEY)
    access = {"x-ms-blob-public-access": "container"} if bucket.startswith("public") else {}
    assert azurite_server.request("PUT", f"/{bucket}", "restype=container", access)[0] == 201

    def peek(name):
        return azurite_server.request("GET", f"/{bucket}/{name}")[1]

    return Place(f"az://{bucket}", peek, Storage(), ("AZURE_STORAGE_ACCOUNT_KEY",))


@pytest.fixture
def pvc(tmp_path, monkeypatch):
    claim = tmp_path / "claims" / "data"
    claim.mkdir(parents=True)
    monkeypatch.setenv("QUANTCAL_CLAIMS_DIR", str(claim.parent))
    return Place("pvc://data", lambda name: (claim / name).read_bytes(), Storage())


@pytest.fixture(params=["s3", "gs", "az", "pvc"])
def anywhere(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["s3", "gs", "az"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_bare_model(tmp_path_factory.mktemp("model"))
