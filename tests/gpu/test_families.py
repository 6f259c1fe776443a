"""On a GPU the experts are observed in vLLM's Triton backend, so each comparison runs again."""

import statistics
from contextlib import closing

import pytest
import torch

from quantcal_worker.calibration.rank import Rank
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.statistics import codec
from tests.gpu.settings import ENGINE
from tests.gpu.sources import as_block_fp8
from tests.support import reference, serving
from tests.support.jobs import LENGTHS, SEARCH, load_spec, run_here, write_job
from tests.support.models import write_tiny_model
from tests.support.rows import token_rows, write_token_rows

FP8 = {"scheme": "fp8-static", "kvCache": {}}


@pytest.fixture
def run(tmp_path):
    def calibrate(model, granularity="per-head", dtype="auto", **sections):
        rows = write_token_rows(tmp_path / "rows.jsonl", LENGTHS)
        engine = ENGINE | {"dtype": dtype}
        calibration = {"kvCache": {"granularity": granularity, "search": SEARCH}}
        return run_here(
            write_job(tmp_path, model, rows, engine=engine, calibration=calibration, **sections)
        )

    return calibrate


def assert_close_to_transformers(output, model, typical):
    """Rounding sends a few tokens to other experts, and such a token may hold an extreme."""
    seen = reference.observe(model, token_rows(LENGTHS))
    actual, expected = reference.stored_ranges(output), reference.ranges(seen, per_head=True)
    assert sorted(actual) == sorted(expected)
    errors = [
        float((torch.tensor(actual[key][end]) / torch.tensor(value) - 1).abs().max())
        for key, bounds in expected.items()
        for end, value in bounds.items()
    ]
    assert statistics.median(errors) < typical
    assert max(errors) < 0.35
    counts = reference.token_counts(seen)
    assert reference.stored_counts(output) == pytest.approx(counts, rel=4 * typical)


@pytest.mark.parametrize("family", ["qwen3_moe", "hy3"])
def test_in_float32_ranges_and_counts_are_those_of_transformers(tmp_path, run, family, monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    model = write_tiny_model(tmp_path / "source", family)
    output, seen = run(model, dtype="float32"), reference.observe(model, token_rows(LENGTHS))
    expected = reference.ranges(seen, per_head=True)
    reference.assert_ranges_agree(reference.stored_ranges(output), expected, tolerance=1e-3)
    assert reference.stored_counts(output) == reference.token_counts(seen)


@pytest.mark.parametrize(
    ("family", "quantization", "arguments"),
    [
        ("llama", FP8, {}),
        ("mixtral", FP8, {}),
        ("granite_moe", FP8, {}),
        ("hy3", FP8, serving.WITH_DRAFT),
        ("deepseek_v3", {"scheme": "fp8-static", "format": "fp8"}, serving.WITH_DRAFT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_in_bfloat16_a_job_agrees_with_transformers_and_its_checkpoint_is_served(
    tmp_path, run, family, quantization, arguments
):
    model = write_tiny_model(tmp_path / "source", family)
    output = run(model, quantization=quantization)
    assert_close_to_transformers(output, model, typical=0.01)
    with serving.serve(output / "model", "cuda", max_logprobs=-1, **arguments) as llm:
        assert serving.loaded_scales(llm) == serving.written_scales(output / "model")
        assert serving.divergences(llm, model, token_rows(range(30, 45), seed=1)).mean() < 0.03


def test_the_fp8_format_is_served_with_its_scales(tmp_path, run):
    model = write_tiny_model(tmp_path / "source", "qwen3_moe")
    output = run(model, "per-tensor", quantization=FP8 | {"format": "fp8"})
    with serving.serve(output / "model", "cuda", max_logprobs=-1, kv_cache_dtype="fp8") as llm:
        assert serving.loaded_scales(llm) == serving.written_scales(output / "model")
        assert serving.divergences(llm, model, token_rows(range(30, 45), seed=1)).mean() < 0.03


@pytest.mark.parametrize("family", ["hy3", "deepseek_v3"])
def test_a_block_fp8_source_gives_the_statistics_of_its_original(tmp_path, run, family):
    model = write_tiny_model(tmp_path / "source", family, num_key_value_heads=4)
    assert_close_to_transformers(run(as_block_fp8(model, tmp_path / "fp8")), model, typical=0.04)


@pytest.mark.parametrize("cache_bytes", [2**26, 2**19])
def test_a_unit_has_the_same_bytes_whatever_ran_before_it(tmp_path, cache_bytes):
    """A unit starts while the last still runs, unless the cache is too small for both."""
    model = write_tiny_model(tmp_path / "source", "qwen3_moe")
    rows = write_token_rows(tmp_path / "rows.jsonl", [17 + 37 * n % 200 for n in range(96)])
    engine = ENGINE | {"maxBatchedTokens": 512, "args": {"kv_cache_memory_bytes": cache_bytes}}
    sections = {"dataset": {"samples": 96}, "calibration": {"collect": "all"}}
    job = prepare(load_spec(write_job(tmp_path, model, rows, engine=engine, **sections)))
    rank, stored = Rank(job), []
    rank.start()
    with closing(rank.replica):
        for units in (job.plan.units, job.plan.units[::-1]):
            for unit in units:
                rank.run(unit)
            rank.flush()
            stored.append([codec.encode(job.work.read_partial(unit)) for unit in job.plan.units])
    assert len(stored[0]) > 4
    assert stored[0] == stored[1]
