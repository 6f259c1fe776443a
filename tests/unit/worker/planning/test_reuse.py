"""`calibration.from`, with the statistics of an earlier job."""

import json
import shutil

import pytest

from tests.support.jobs import contents, without_lock
from tests.support.models import (
    configure,
    write_tiny_model,
)
from tests.support.stored import prepare_and_merge
from tests.support.written import PLAIN

FP8 = {"scheme": "fp8-static"} | PLAIN


@pytest.fixture
def earlier(job, tmp_path):
    prepare_and_merge(job(quantization=FP8 | {"kvCache": {}}))
    return tmp_path / "out/calibration"


def test_a_copy_of_the_model_gets_the_first_job_s_checkpoint(
    earlier, reusing, quantcal, model, tmp_path
):
    assert quantcal("quantize", tmp_path / "job.yaml").exit_code == 0
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile)
    before = contents(earlier)

    result = quantcal("run", reusing("out/calibration", copy))
    assert result.exit_code == 0, result.stderr
    assert without_lock(tmp_path / "new/model") == without_lock(tmp_path / "out/model")
    assert contents(earlier) == before
    written = sorted(path.name for path in (tmp_path / "new").iterdir())
    assert written == ["model", "report.html", "report.json", "work"]


def test_a_job_that_collected_all_serves_another_scheme(job, reusing, quantcal):
    prepare_and_merge(job(calibration={"collect": "all"}, quantization=FP8))

    result = quantcal("run", reusing("out/calibration", quantization={"scheme": "w4a16"}))
    assert (result.exit_code, "channel statistics" in result.stderr) == (0, False)


def test_a_job_that_collected_only_ranges_cannot_serve_four_bit_weights(earlier, reusing, refusal):
    assert "no channel statistics" in refusal(reusing(earlier, quantization={"scheme": "w4a16"}))


def test_the_source_is_checked_though_no_engine_will_load_it(earlier, model, reusing, refusal):
    configure(model, tie_word_embeddings=True)  # Its stored head is not its embedding.
    assert "set tie_word_embeddings to false" in refusal(reusing(earlier))


def test_the_stages_run_one_by_one(earlier, reusing, quantcal, refusal, tmp_path):
    path = reusing(earlier)
    assert "run `quantcal prepare` first" in refusal(path, "quantize")

    for stage in ("prepare", "calibrate", "merge", "quantize"):
        assert quantcal(stage, path).exit_code == 0
    assert (tmp_path / "new/model/config.json").exists()
    assert not (tmp_path / "new/calibration").exists()


def test_plan_shows_the_checkpoint_and_no_work_for_a_gpu(earlier, reusing, quantcal):
    facts = json.loads(quantcal("plan", "--json", reusing(earlier)).stdout)

    assert (facts["units"], facts["calibrated"]) == (0, True)
    assert 0 < facts["checkpointBytes"] < facts["modelBytes"]
    assert 1 in facts["tensorParallelSizes"]


def tune_values(tensors):
    for name in tensors:
        if name.endswith("v_proj.weight"):
            tensors[name] = tensors[name] * 1.02


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("qwen3", {"edit": tune_values}, "the weights differ"),
        ("qwen3", {"tie_word_embeddings": True}, "names or shapes differ"),
        ("llama", {}, "the architecture differs"),
    ],
)
def test_another_model_is_refused(earlier, reusing, refusal, tmp_path, family, settings, words):
    other = write_tiny_model(tmp_path / "other", family, **settings)

    assert words in refusal(reusing(earlier, other))


def test_statistics_of_dummy_weights_are_refused(earlier, reusing, refusal):
    manifest = earlier / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"dummyWeights": True}))

    assert "engine.dummyWeights" in refusal(reusing(earlier))


@pytest.mark.parametrize("file", ["activation_stats.json", "statistics.safetensors"])
def test_an_edited_file_is_refused(earlier, reusing, refusal, file):
    (earlier / file).write_bytes((earlier / file).read_bytes() + b" ")

    assert f"{file} is missing or was edited" in refusal(reusing(earlier))


def test_an_unfinished_or_absent_folder_is_refused(earlier, reusing, refusal):
    (earlier / "manifest.json").unlink()

    assert "has not finished" in refusal(reusing(earlier))
    assert "it has no activation_stats.json" in refusal(reusing("nowhere"))
