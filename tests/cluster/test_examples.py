import json

import pytest
import yaml

from quantcal_worker.jobfile import load_job
from tests.support.checkout import ROOT

EXAMPLES = ROOT / "examples"
LAPTOP = EXAMPLES / "laptop/job.yaml"
JOBS = [*sorted(EXAMPLES.glob("*.yaml")), *sorted(EXAMPLES.glob("**/job.yaml"))]


def name_of(path):
    return str(path.relative_to(EXAMPLES))


def dry_run(cluster, job, check=True):
    options = ["--dry-run=server", "--validate=strict", "--namespace=default", "--filename=-"]
    return cluster.kubectl("create", *options, stdin=job, check=check)


@pytest.mark.parametrize("path", JOBS, ids=name_of)
def test_the_worker_loads_the_example(path):
    assert load_job(path).spec.quantization


# test_gitops_examples.py submits the job that Kustomize completes.
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=name_of)
@pytest.mark.usefixtures("crd")
def test_the_api_server_takes_the_example(cluster, path):
    assert "created" in dry_run(cluster, path.read_text()).stdout


@pytest.mark.usefixtures("crd")
def test_the_laptop_example_needs_only_storage_uris_to_run_in_a_cluster(cluster):
    job = yaml.safe_load(LAPTOP.read_text())
    for field in ("dataset", "output"):
        job["spec"][field]["uri"] = f"s3://bucket/{job['spec'][field]['uri']}"

    assert "is invalid" in dry_run(cluster, LAPTOP.read_text(), check=False).stderr
    assert "created" in dry_run(cluster, json.dumps(job)).stdout
