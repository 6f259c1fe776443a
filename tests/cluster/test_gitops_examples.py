import json
import shutil

import pytest
import yaml

from tests.support.checkout import ROOT

EXAMPLE = ROOT / "examples/gitops/kustomize"


pytestmark = pytest.mark.usefixtures("crd")


def test_a_new_revision_is_a_valid_job_with_its_own_name_and_output(cluster, namespace, tmp_path):
    def submit(folder):
        built = cluster.kubectl("kustomize", folder).stdout
        dry_run = ["--dry-run=server", "--validate=strict", f"--namespace={namespace}"]
        answer = cluster.kubectl("create", *dry_run, "--filename=-", "--output=json", stdin=built)
        job = json.loads(answer.stdout)
        return job["metadata"]["name"], job["spec"]["output"]["uri"]

    text = (EXAMPLE / "job.yaml").read_text()
    old, new = yaml.safe_load(text)["spec"]["model"]["revision"], "f" * 40
    edited = shutil.copytree(EXAMPLE, tmp_path / "edited")
    (edited / "job.yaml").write_text(text.replace(old, new))

    assert text.count(old) == 1
    assert submit(EXAMPLE) == (f"qwen3-fp8-{old}", f"s3://artifacts/qwen3-fp8/{old}")
    assert submit(edited) == (f"qwen3-fp8-{new}", f"s3://artifacts/qwen3-fp8/{new}")
