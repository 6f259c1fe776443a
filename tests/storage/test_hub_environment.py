"""storage.caBundle and the memory of downloads, in a fresh process with the real hf_xet."""

import json
import os
import ssl
import sys

import hf_xet
import pytest

from quantcal_api.spec import Storage
from quantcal_worker.model.hub.environment import configure_hub
from tests.storage import minio
from tests.storage.hub import REPOSITORY, stand_in
from tests.support import commands

WEIGHTS = "model.safetensors"

# A Ray actor, like this process, has nothing of the bundle but the spec.
FETCH = f"""
import json, sys
import hf_xet
from quantcal_api.spec import Model, Storage
from quantcal_worker.dataset.hub import HubTree
from quantcal_worker.model.source import SourceModel

source = SourceModel(Model(uri=sys.argv[1]), Storage(ca_bundle=sys.argv[2]))
tree, _ = HubTree.open("hf://datasets/{REPOSITORY}")
print(json.dumps({{
    "tensors": list(source.tensors),
    "weights": (source.fetch(weights=True) / "{WEIGHTS}").read_bytes().hex(),
    "rows": b"".join(tree.file("rows.jsonl").stream()).decode(),
    "buffers": hf_xet.XetConfig().get("reconstruction.download_buffer_limit"),
}}))
"""


@pytest.fixture
def authorities(tmp_path):
    """The certificate of the stand-in's CA, and that of another."""
    for name in ("own", "other"):
        (tmp_path / name).mkdir()
    return minio.certify(tmp_path / "own"), minio.certify(tmp_path / "other")


@pytest.fixture
def hub(tiny_model, authorities):
    tls, certs = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), authorities[0].parent / "certs"
    tls.load_cert_chain(certs / "public.crt", certs / "private.key")
    files = {file.name: file.read_bytes() for file in tiny_model.iterdir()}
    with stand_in(files | {"rows.jsonl": b"{}"}, tls) as hub:
        hub.serves = "redirects"
        hub.xet_hashes[WEIGHTS] = hf_xet.hash_files([str(tiny_model / WEIGHTS)])[0].hash
        yield hub


def fetch(hub, home, uri, bundle, **variables):
    env = {n: v for n, v in os.environ.items() if not n.startswith(("HF_", "SSL_CERT_"))}
    env |= {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", FETCH, uri, bundle.read_text()]
    return json.loads(commands.run(command, env=env | variables).stdout)


@pytest.mark.parametrize("trusted_by", ["the bundle", "the roots that were trusted before"])
def test_every_client_of_the_hub_trusts_both(hub, authorities, tmp_path, trusted_by):
    bundle, roots = authorities if trusted_by == "the bundle" else reversed(authorities)
    found = fetch(hub, tmp_path, f"hf://{REPOSITORY}", bundle, SSL_CERT_FILE=str(roots))
    assert found["tensors"] == ["model.norm.weight"]
    assert (found["weights"], found["rows"]) == (hub.files[WEIGHTS].hex(), "{}")
    assert any("Bearer xet" in headers.values() for headers in hub.cdn_requests)
    assert found["buffers"] <= 2**29


def test_a_dataset_gets_the_bundle_though_the_model_is_local(
    hub, authorities, tiny_model, tmp_path
):
    choice = {"HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_LIMIT": "30gb"}
    found = fetch(hub, tmp_path, str(tiny_model), authorities[0], **choice)
    assert (found["rows"], found["buffers"]) == ("{}", 30 * 10**9)


def test_the_systems_roots_stay_trusted(authorities, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    system = set(ssl.create_default_context().get_ca_certs(binary_form=True))
    configure_hub(Storage(ca_bundle=authorities[0].read_text()))
    now = ssl.create_default_context(cafile=os.environ["SSL_CERT_FILE"])
    own = ssl.PEM_cert_to_DER_cert(authorities[0].read_text())
    assert set(now.get_ca_certs(binary_form=True)) >= system | {own}
