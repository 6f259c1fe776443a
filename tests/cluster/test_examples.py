import json
import shutil

import pytest
import yaml

from quantcal_worker.cli.jobfile import load_job
from tests.support.checkout import ROOT

EXAMPLES = ROOT / "examples"
LAPTOP = EXAMPLES / "laptop/job.yaml"
GITOPS = EXAMPLES / "gitops/kustomize"
JOBS = [*sorted(EXAMPLES.glob("*.yaml")), *sorted(EXAMPLES.glob("**/job.yaml"))]


def name_of(path):
    return str(path.relative_to(EXAMPLES))


@pytest.mark.parametrize("path", JOBS, ids=name_of)
def test_the_worker_loads_the_example(path):
    assert load_job(path).spec.quantization


# The last test submits the job that Kustomize completes.
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=name_of)
@pytest.mark.usefixtures("crd")
def test_the_api_server_takes_the_example(cluster, path):
    assert "created" in cluster.dry_run(path.read_text()).stdout


@pytest.mark.usefixtures("crd")
def test_the_laptop_example_needs_only_storage_uris_to_run_in_a_cluster(cluster):
    job = yaml.safe_load(LAPTOP.read_text())
    for field in ("dataset", "output"):
        job["spec"][field]["uri"] = f"s3://bucket/{job['spec'][field]['uri']}"

    assert "is invalid" in cluster.dry_run(LAPTOP.read_text(), check=False).stderr
    assert "created" in cluster.dry_run(job).stdout


@pytest.mark.usefixtures("crd")
def test_a_new_revision_is_a_valid_job_with_its_own_name_and_output(cluster, tmp_path):
    def submit(folder):
        built = cluster.kubectl("kustomize", folder).stdout
        job = json.loads(cluster.dry_run(built, "--output=json").stdout)
        return job["metadata"]["name"], job["spec"]["output"]["uri"]

    text = (GITOPS / "job.yaml").read_text()
    old, new = yaml.safe_load(text)["spec"]["model"]["revision"], "f" * 40
    edited = shutil.copytree(GITOPS, tmp_path / "edited")
    (edited / "job.yaml").write_text(text.replace(old, new))

    assert text.count(old) == 1
    assert submit(GITOPS) == (f"qwen3-fp8-{old}", f"s3://artifacts/qwen3-fp8/{old}")
    assert submit(edited) == (f"qwen3-fp8-{new}", f"s3://artifacts/qwen3-fp8/{new}")
