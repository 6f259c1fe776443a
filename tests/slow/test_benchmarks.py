"""Runs, at a tiny size, the benchmarks that time whole processes or run many jobs."""

import json
import os
import re
from unittest import mock

import pytest

from benchmarks import fetching, floor, llm_compressor_job, refinement, search, stride, whole_job
from benchmarks.workloads import TINY_LLAMA, write_llama
from tests.engine.test_benchmarks import figures, printed_by, subject  # noqa: F401 - Fixtures.
from tests.support.rows import write_token_rows


def test_the_whole_job_benchmark_times_the_job_its_floor_and_both_models(printed_by):  # noqa: F811
    printed = printed_by(whole_job, "--tiny --layers 1 --variants kv --no-peer --serving")
    ours, kl = map(float, re.search(r"with KV scales, on cpu: (\S+) s, KL (\S+)", printed).groups())
    ((least, ratio),) = figures(r"the floor: # s, of which the job takes #x", printed)
    assert 0 < kl < 0.01
    assert ratio == pytest.approx(ours / least, rel=0.05)
    assert all(f"{stage}: " in printed for stage in ("calibrate", "quantize", "verify"))
    serving = json.loads(printed[printed.index("{") :])
    assert all(serving[model]["outputTokensPerSecond"] > 0 for model in ("source", "checkpoint"))


def test_the_fetching_benchmark_is_held_to_the_lines_rate(printed_by):  # noqa: F811
    with mock.patch.dict(os.environ):
        printed = printed_by(fetching, "--tiny --layers 3 --rate 0.25")
    stages = figures(r"Its # MiB take # s on the line, and the stage # s", printed)
    assert len(stages) == 2
    assert all(size > 0.5 and taken > download for size, download, taken in stages)


def test_the_stride_benchmark_skips_tokens_only_by_default(printed_by, subject, monkeypatch):  # noqa: F811
    monkeypatch.setattr(stride.units, "_ENOUGH_MOMENT_TOKENS", 16)
    printed = printed_by(stride, *subject.arguments, "--schemes int8-dynamic")
    (default,), (every,) = figures(r"int8-dynamic: KL #", printed)
    assert 0 < every != default


def test_the_search_benchmark_compares_mixes_of_one_size(printed_by, subject):  # noqa: F811
    printed = printed_by(search, *subject.arguments, "--no-peer --bits 6 --max-kl 0.01")
    by_ends, searched, for_limit = figures(r": # at # bits a weight", printed)
    assert 4.25 < searched[1] <= by_ends[1] <= 6
    assert searched[0] <= by_ends[0]
    assert for_limit[0] < 0.0102
    assert figures(r"loads it, its KL is #", printed) == [[pytest.approx(for_limit[0], abs=2e-4)]]


def test_the_refinement_benchmark_measures_two_depths_and_two_counts_of_experts(printed_by):  # noqa: F811
    printed = printed_by(refinement, "hy3 --tiny --no-peer")
    runs = figures(
        r"hy3, # layers, # experts, 128 tokens, on cpu: # s, .* # GiB of the host", printed
    )
    assert [run[:2] for run in runs] == [[4, 16], [8, 16], [1, 192]]
    assert all(seconds > 0 and memory > 0.1 for _, _, seconds, memory in runs)


@pytest.fixture
def source_and_rows(tmp_path):
    source = write_llama(tmp_path / "source", TINY_LLAMA, layers=1)
    return str(source), str(write_token_rows(tmp_path / "rows.jsonl", [16] * 10))


def test_the_floor_benchmark_runs_every_row_through_each_model(source_and_rows, monkeypatch):
    from vllm import LLM

    real, answers = LLM.generate, []
    monkeypatch.setattr(LLM, "generate", lambda *a, **named: answers.append(real(*a, **named)))
    floor.main([*source_and_rows, "--source", *source_and_rows])
    floor.main(source_and_rows)
    assert [len(each) for each in answers] == [10] * 3
    assert [bool(each[0].prompt_logprobs) for each in answers] == [False, False, True]


def test_the_llm_compressor_job_benchmark_runs_up_to_the_peer(
    source_and_rows, tmp_path, monkeypatch
):
    """llm-compressor cannot be installed beside our transformers."""
    shapes = []

    def quantize(model, batches, **_):
        shapes.extend(model(**batch).logits.shape[:2] for batch in batches)

    monkeypatch.setattr(llm_compressor_job, "quantize", quantize)
    llm_compressor_job.main([*source_and_rows, str(tmp_path / "peer")])
    assert shapes == [(8, 16), (2, 16)]
    assert (tmp_path / "peer/model.safetensors").exists()
