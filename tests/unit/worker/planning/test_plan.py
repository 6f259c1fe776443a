import importlib.metadata
import json
import shutil

import pytest

from benchmarks.workloads import HY3
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.source import SourceModel
from quantcal_worker.model.tensor_parallel import check_tensor_parallel
from quantcal_worker.planning.rows import choose_rows
from quantcal_worker.stages.check import check
from tests.support import breaking
from tests.support.byte_tokenizer import write_tokenizer
from tests.support.jobs import LENGTHS, load_spec
from tests.support.models import write_tiny_model
from tests.support.rows import token_rows, write_token_rows


def planned(path):
    return check(load_spec(path))


def test_plan_prints_the_size_of_the_job_and_writes_nothing(quantcal, job, tmp_path):
    summary = json.loads(quantcal("plan", job(), "--json").stdout)
    assert (summary["samples"], summary["tokens"]) == (len(LENGTHS), sum(LENGTHS))
    assert summary["units"] == 5
    assert len(summary["fingerprint"]) == 64
    assert not (tmp_path / "out").exists()


def test_long_rows_are_cut_and_short_ones_are_not_padded(job):
    samples = planned(job(dataset={"maxLength": 30})).samples
    assert [sample.ids.tolist() for sample in samples] == [row[:30] for row in token_rows(LENGTHS)]


def test_a_seed_draws_the_same_distinct_rows_from_the_whole_file(job):
    def drawn(seed):
        samples = planned(job(dataset={"samples": 5, "seed": seed})).samples
        return [token_rows(LENGTHS).index(sample.ids.tolist()) for sample in samples]

    assert drawn(1) == drawn(1) != drawn(2)
    assert len(set(drawn(1))) == 5
    assert {row for seed in range(30) for row in drawn(seed)} == set(range(len(LENGTHS)))


def test_a_file_saved_on_windows_gives_the_same_plan(job, rows):
    clean = planned(job()).plan.fingerprint
    rows.write_bytes(b"\xef\xbb\xbf" + rows.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert planned(job()).plan.fingerprint == clean


def test_too_few_rows_is_a_warning_with_both_numbers(quantcal, job):
    result = quantcal("plan", job(dataset={"samples": 99}))
    assert result.exit_code == 0
    assert "99 samples were asked for" in result.stderr
    assert f"has only {len(LENGTHS)}" in result.stderr


@pytest.mark.parametrize(
    ("sections", "changes_statistics"),
    [
        ({"parallelism": {"dataParallel": 3, "placementStrategy": "SPREAD"}}, False),
        ({"engine": {"gpuMemoryUtilization": 0.5}}, False),
        ({"quantization": {"scheme": "fp8-static", "errorFeedback": False}}, False),
        ({"quantization": {"scheme": "fp8-static"}}, True),
        ({"calibration": {"collect": "all"}}, True),
        ({"parallelism": {"tensorParallel": 2}}, True),
        ({"engine": {"dtype": "bfloat16"}}, True),
        ({"engine": {"maxBatchedTokens": 128}}, True),
        ({"engine": {"dummyWeights": True}}, True),
        ({"dataset": {"samples": 19}}, True),
        ({"dataset": {"maxLength": 99}}, True),
        ({"calibration": {"kvCache": {"search": {}}}}, True),
        ({"calibration": {"kvCache": {"granularity": "none"}}}, True),
    ],
)
def test_the_fingerprint_follows_what_changes_the_statistics(job, sections, changes_statistics):
    before = planned(job()).plan.fingerprint
    assert (planned(job(**sections)).plan.fingerprint != before) == changes_statistics


def test_the_fingerprint_follows_the_tokens_and_the_weights_but_not_the_readme(job, rows, model):
    seen = [planned(job()).plan.fingerprint]
    (model / "README.md").write_text("A model.")
    assert planned(job()).plan.fingerprint == seen[0]
    write_token_rows(rows, LENGTHS, seed=1)
    seen.append(planned(job()).plan.fingerprint)
    write_tiny_model(model, "qwen3", seed=1)
    seen.append(planned(job()).plan.fingerprint)
    assert len(set(seen)) == 3


def test_a_claim_is_read_from_its_mount(job, model, tmp_path, monkeypatch):
    shutil.copytree(model, tmp_path / "claims" / "weights" / "tiny model 100%")
    monkeypatch.setenv("QUANTCAL_CLAIMS_DIR", str(tmp_path / "claims"))
    source = planned(job(model={"uri": "pvc://weights/tiny model 100%"})).source
    assert source.fetch(weights=True) == tmp_path / "claims" / "weights" / "tiny model 100%"
    assert "model.norm.weight" in source.tensors


def test_padding_that_an_attention_mask_marks_is_dropped(job, rows):
    rows.write_text('{"input_ids": [0, 5, 6, 0, 0], "attention_mask": [0, 1, 1, 0, 0]}')
    assert planned(job()).samples[0].ids.tolist() == [5, 6]


def test_mtp_is_calibrated_only_if_its_tensors_are_there(job, model):
    write_tiny_model(model, "hy3")
    assert planned(job()).plan.engine.mtp
    assert not planned(job(calibration={"mtp": "disabled"})).plan.engine.mtp
    write_tiny_model(model, "hy3", edit=breaking.without("model.layers.2."))
    assert not planned(job()).plan.engine.mtp


def test_tp_must_not_cut_through_the_blocks_of_a_block_fp8_model():
    check_tensor_parallel(ModelConfig(HY3), 16)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    with pytest.raises(StageError, match=r"FP8 blocks of 128 .* These work: 1, 2, 4$"):
        check_tensor_parallel(ModelConfig(HY3 | {"quantization_config": settings}), 16)


def test_a_tekken_file_beside_the_tokenizer_changes_no_token(job, model, rows):
    write_tokenizer(model)
    rows.write_text('{"text": "hello"}\n')
    before = planned(job()).samples[0].ids.tolist()
    data = importlib.metadata.distribution("mistral_common").locate_file("mistral_common/data")
    shutil.copy(data / "tekken_240718.json", model / "tekken.json")
    config = json.loads((model / "config.json").read_text())
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    (model / "config.json").write_text(json.dumps(config | mistral))
    spec = load_spec(job())
    assert (
        choose_rows(spec, SourceModel(spec.model, spec.storage)).calibration.ids[0].tolist()
        == before
    )
