import json
import shutil

import pytest
import yaml

from tests.support.checkout import ROOT
from tests.support.jobs import report_in
from tests.support.models import write_tiny_model
from tests.support.rows import write_token_rows

# With an empty cache, an install first downloads 5 GB.
pytestmark = pytest.mark.timeout(1800)


def assert_published(output):
    assert report_in(output)["passed"]
    assert (output / "report.html").exists()
    assert "quantization_config" in json.loads((output / "model/config.json").read_text())


def test_the_operator_extra_has_no_torch_and_runs_the_operator(installation, wheel):
    installation.install(f"{wheel}[operator]")

    assert installation.packages().isdisjoint({"ray", "torch", "vllm"})
    assert "usage:" in installation.run("quantcal-operator", "--help").stdout
    refusal = installation.run("quantcal", "run", "job.yaml", check=False)
    assert refusal.returncode != 0
    assert "[worker]" in refusal.stderr
    assert "Traceback" not in refusal.stderr


def test_the_wheel_runs_the_laptop_example(installation, wheel, tmp_path):
    for name in ("job.yaml", "prompts.jsonl"):
        shutil.copy(ROOT / "examples/laptop" / name, tmp_path)
    installation.install(f"{wheel}[worker]")

    installation.run("quantcal", "run", "job.yaml")

    assert_published(tmp_path / "out")
    assert "kopf" not in installation.packages()


def test_the_last_commit_installs_from_a_git_url_and_runs_a_whole_job(installation, tmp_path):
    write_tiny_model(tmp_path / "tiny", "qwen3")
    write_token_rows(tmp_path / "rows.jsonl", [60, 50, 64, 40] * 8)
    job = yaml.safe_load((ROOT / "examples/laptop/job.yaml").read_text())
    job["spec"] |= {"model": {"uri": "tiny"}, "dataset": {"uri": "rows.jsonl", "samples": 8}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    installation.install(f"quantcal[worker] @ git+{ROOT.as_uri()}")

    installation.run("quantcal", "run", "job.yaml")

    assert_published(tmp_path / "out")
