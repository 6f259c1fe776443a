"""CalibrationJobs under the installed operator, in namespaces that enforce `restricted`."""

import shutil

import pytest

from tests.cluster.jobs.inputs import LENGTHS, PODS
from tests.cluster.product import Job, installed
from tests.support.checkout import ROOT
from tests.support.models import write_tiny_model
from tests.support.rows import write_token_rows

# Run only when it is named, as `make test-images` does.
collect_ignore = ["test_images.py"]


@pytest.fixture(scope="package", autouse=True)
def operator(cluster):
    with installed(cluster, "--set=allowRdma=true"):
        yield


@pytest.fixture(scope="package")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_tiny_model(folder / "tiny", "qwen3")
    write_tiny_model(folder / "wide", "llama", num_attention_heads=16, head_dim=8)
    write_token_rows(folder / "rows.jsonl", LENGTHS)
    write_token_rows(folder / "held-out.jsonl", LENGTHS[:4], seed=1)
    (folder / "malformed.jsonl").write_text('{"input_ids": [5, 6]}\n{"input_ids": [5,\n')
    for file in folder.rglob("*.safetensors"):
        file.chmod(0o644)  # Pods read these as another user.
    return folder


@pytest.fixture(scope="package")
def bucket(cluster, inputs):
    uri = cluster.s3.make_bucket()
    cluster.s3.upload(inputs, uri)
    return uri


@pytest.fixture(scope="package")
def spec_in(cluster, bucket, tmp_path_factory):
    """Readies a namespace, and returns a function that completes a spec for it."""
    site = tmp_path_factory.mktemp("site")
    shutil.copy(ROOT / "tests/support/ray_site/sitecustomize.py", site)

    def spec_in(namespace):
        cluster.claim("site", namespace, site)
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}}
        cluster.apply(secret | {"stringData": cluster.s3.credentials}, namespace)
        return lambda name, **fields: {
            "model": {"uri": f"{bucket}/tiny"},
            "dataset": {"uri": f"{bucket}/rows.jsonl", "samples": len(LENGTHS)},
            # It takes a minute, so only the jobs that are about it turn it on.
            "verification": {"enabled": False},
            "output": {"uri": f"{bucket}/out/{name}"},
            "storage": {"secretName": "s3", "endpoint": cluster.s3.endpoint},
            "pods": PODS,
            "backoffLimit": 0,
            **fields,
        }

    return spec_in


@pytest.fixture
def submit(cluster, namespace, spec_in):
    spec = spec_in(namespace)
    return lambda name, **fields: Job(cluster, namespace, name, spec(name, **fields))
