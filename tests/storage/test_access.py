"""Certificates, endpoints and credentials. What a retry cannot mend is final, and names the fix."""

import json
import os
import ssl
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from quantcal_api.locations import RETRY_SECONDS_VARIABLE
from quantcal_api.outcome import Cause
from quantcal_api.spec import Storage
from quantcal_worker.common.errors import StageError
from quantcal_worker.storage import Folder
from tests.storage import azurite, minio
from tests.storage.programs import program
from tests.support.commands import run
from tests.support.loopback import Handler, serving, switched_off


@pytest.fixture
def refusal(monkeypatch):
    """Even where a fault would be retried for two minutes, as in a pod."""
    monkeypatch.setenv(RETRY_SECONDS_VARIABLE, "120")

    def refused(action, cause=Cause.INVALID_SPEC):
        start = time.monotonic()
        with pytest.raises(StageError) as caught:
            action()
        assert time.monotonic() - start < 10
        assert caught.value.cause is cause, caught.value
        return caught.value.message

    return refused


def test_an_untrusted_certificate(s3, refusal):
    settings = s3.settings.replace(ca_bundle=None)
    assert "storage.caBundle" in refusal(lambda: Folder.open(s3.uri, settings).files())


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [("127.0.0.1", "localhost", "for another name"), ("https", "http", "with https://")],
)
def test_an_endpoint_that_is_nearly_right(s3, refusal, old, new, words):
    settings = s3.settings.replace(endpoint=s3.settings.endpoint.replace(old, new))
    assert words in refusal(lambda: Folder.open(s3.uri, settings).files())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-addext basicConstraints=CA:TRUE", "one with CA:FALSE"),
        ("-not_before 20200101000000Z -not_after 20210101000000Z", "has expired"),
    ],
)
def test_a_certificate_that_trust_cannot_mend(s3, refusal, tmp_path, options, words):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    new = f"req -x509 -noenc -newkey ed25519 -subj /CN=server {options}".split()
    run([program("openssl"), *new, "-keyout", key, "-out", certificate])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    class Secure(Handler):
        def handle(self):
            with suppress(OSError):
                context.wrap_socket(self.request, server_side=True).close()

    with serving(Secure) as endpoint:
        endpoint = endpoint.replace("http", "https")
        settings = Storage(endpoint=endpoint, ca_bundle=certificate.read_text())
        assert words in refusal(lambda: Folder.open(s3.uri, settings))


def test_tls_to_a_server_that_has_none(az, azurite_server, refusal, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", azurite_server.endpoint.replace("http", "https"))
    assert "with http://" in refusal(lambda: az.open().files())


def test_a_bundle_that_has_lost_its_line_breaks(s3, refusal):
    settings = s3.settings.replace(ca_bundle=" ".join(s3.settings.ca_bundle.split()))
    assert "`|` block" in refusal(lambda: Folder.open(s3.uri, settings))


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_the_usual_variables_give_the_endpoint_and_the_ca(s3, minio_server, variable):
    variables = {variable: str(minio_server.ca_file), "AWS_ENDPOINT_URL": minio_server.endpoint}
    code = (
        "from quantcal_api.spec import Storage; from quantcal_worker.storage import Folder;"
        f"Folder.open({s3.uri!r}, Storage()).write('file', b'x')"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | variables, check=True)
    assert s3.peek("file") == b"x"


def test_the_jobs_endpoint_wins_over_the_environments(s3, gcs_endpoint, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, gcs_endpoint)
    assert s3.open().files() == {}


def test_a_bucket_that_does_not_exist(store, refusal):
    folder = Folder.open(f"{store.uri}-absent/out", store.settings)
    assert "no such bucket" in refusal(folder.files)
    assert "no such bucket" in refusal(lambda: folder.create("claim", b"x"))


def test_wrong_credentials(store, refusal, monkeypatch):
    monkeypatch.setenv(store.credentials[-1], "d3Jvbmc=")
    for action in (store.open().files, lambda: store.open().write("file", b"x")):
        assert "no credentials" not in refusal(action, Cause.STORAGE_DENIED)


def without_credentials(store, monkeypatch):
    monkeypatch.setenv("HOME", os.devnull)  # gcloud leaves its login there.
    for name in store.credentials:
        monkeypatch.delenv(name)
    folder = store.open()
    assert folder.backend.connection.anonymous, "a request would go to a metadata address"
    return folder


def test_a_laptop_with_no_credentials_is_told_which_to_set(store, refusal, monkeypatch):
    message = refusal(without_credentials(store, monkeypatch).files, Cause.STORAGE_DENIED)
    assert f"no credentials were found: set {store.credentials[0].partition('_')[0]}_" in message


def test_a_public_bucket_needs_no_credentials(store, monkeypatch):
    store.open().write("file", b"open")
    folder = without_credentials(store, monkeypatch)
    assert list(folder.files()) == ["file"]
    assert folder.read("file") == b"open"


def test_a_public_bucket_is_read_unsigned_when_asked(store, monkeypatch):
    store.open().write("file", b"open")
    monkeypatch.setenv(store.credentials[-1], "d3Jvbmc=")
    monkeypatch.setenv(f"{store.credentials[0].partition('_')[0]}_SKIP_SIGNATURE", "true")
    assert store.open().read("file") == b"open"


def test_the_azure_command_lines_variables_work(az, monkeypatch):
    for name in ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", azurite.ACCOUNT)
    monkeypatch.setenv("AZURE_STORAGE_KEY", azurite.KEY)
    assert az.open().files() == {}


class PodIdentity(Handler):
    """Answers as EKS's agent does."""

    def reply(self, _):
        keys = {"AccessKeyId": minio.KEY_ID, "SecretAccessKey": minio.SECRET, "Token": ""}
        allowed = self.headers["Authorization"] == "the pod's token"
        document = json.dumps(keys | {"Expiration": "2100-01-01T00:00:00Z"})
        return (200, {}, document.encode()) if allowed else (403, {}, b"")


def test_a_workload_identity_is_asked_for_credentials(s3, monkeypatch, tmp_path):
    for name in s3.credentials:
        monkeypatch.delenv(name)
    (tmp_path / "token").write_text("the pod's token")
    with serving(PodIdentity) as endpoint:
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", endpoint)
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", endpoint)
        monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))
        s3.open().write("file", b"x")
    assert s3.peek("file") == b"x"


def test_an_identity_that_is_out_of_reach_is_a_fault_that_names_the_fix(s3, monkeypatch):
    for name in s3.credentials:
        monkeypatch.delenv(name)
    monkeypatch.setenv(RETRY_SECONDS_VARIABLE, "0")
    with switched_off() as (refusing, _):
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", refusing)
        with pytest.raises(StageError, match="no credentials were found: set AWS_") as caught:
            Folder.open(s3.uri, s3.settings).files()
    assert caught.value.cause is Cause.STORAGE_FAULT


def test_a_bundle_file_that_is_not_there(s3, refusal, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", "/absent.pem")
    settings = Storage(endpoint=s3.settings.endpoint)
    assert "which AWS_CA_BUNDLE names" in refusal(lambda: Folder.open(s3.uri, settings))
