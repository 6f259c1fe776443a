"""CalibrationJobs under the installed operator, in namespaces that enforce `restricted`.

The tests in `concurrent` run beside two long jobs. Those in this folder need the cluster to
themselves, mostly because they stop the operator or remove KubeRay.
"""

import shutil
from pathlib import Path

import pytest

from tests.cluster.jobs.inputs import IDLE_RAY, LENGTHS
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
def site(tmp_path_factory):
    """The folder that is on the Python path of every pod."""
    folder = tmp_path_factory.mktemp("site")
    shutil.copytree(Path(__file__).with_name("site"), folder, dirs_exist_ok=True)
    shutil.copy(ROOT / "tests/support/ray_site/sitecustomize.py", folder / "ray_loopback.py")
    return folder


@pytest.fixture(scope="package")
def spec_in(cluster, bucket, site):
    """Readies a namespace, and returns a function that completes a spec for it."""

    def spec_in(namespace):
        cluster.claim("site", namespace, site)
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}}
        cluster.apply(secret | {"stringData": cluster.s3.credentials}, namespace)
        return lambda name, **fields: {
            "model": {"uri": f"{bucket}/tiny"},
            "dataset": {"uri": f"{bucket}/rows.jsonl", "samples": 12},
            # It takes a minute, so only the jobs that are about it turn it on.
            "verification": {"enabled": False},
            "output": {"uri": f"{bucket}/out/{name}"},
            "storage": {"secretName": "s3", "endpoint": cluster.s3.endpoint},
            "pods": IDLE_RAY,
            "backoffLimit": 0,
            **fields,
        }

    return spec_in


@pytest.fixture
def submit(cluster, namespace, spec_in):
    spec = spec_in(namespace)
    return lambda name, **fields: Job(cluster, namespace, name, spec(name, **fields))
