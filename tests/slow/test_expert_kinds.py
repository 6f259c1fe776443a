"""Every kind of routed expert is run and observed as transformers runs it."""

import re
from functools import reduce

import numpy as np
import pytest

from quantcal_worker.engine import arguments, environment
from quantcal_worker.plan.types import Baseline
from quantcal_worker.statistics import codec
from quantcal_worker.statistics.observation import Kind, merge
from tests.support.expert_kinds import KINDS, expert_inputs, write_model
from tests.support.jobs import load_spec, write_job
from tests.support.rows import token_rows

SAMPLES = token_rows([40, 17, 1])


def observed_in_vllm(folder, ranks=1):
    environment.configure("cpu")
    from vllm import LLM, SamplingParams

    from quantcal_worker.engine.lifecycle import shut_down

    parallelism = {"tensorParallel": ranks, "expertParallel": True}
    spec = load_spec(write_job(folder / "job", folder, "rows.jsonl", parallelism=parallelism))
    config = arguments.EngineConfig(spec, folder, "cpu", "float32", ranks, False, False, {})
    llm = LLM(**arguments.to_predict(config, Baseline.model_construct(lengths=[64])))
    try:
        llm.collective_rpc("attach_hooks", args=(False, True))
        llm.collective_rpc("begin_unit", args=(False, True, 0, 1))
        prompts = [{"prompt_token_ids": ids} for ids in SAMPLES]
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        return list(map(codec.decode, llm.collective_rpc("read_unit", args=(True,))))
    finally:
        shut_down(llm)


def assert_experts_agree(ranks, expected):
    sites = {
        (int(re.search(r"\.(\d+)\.", name)[1]), name.rpartition(".")[2]): observation
        for name, observation in reduce(merge, ranks).items()
        if observation.site.kind == Kind.EXPERTS
    }
    assert len(sites) == 4
    assert {place[:2] for place in expected} == set(sites)
    assert sum(site.tokens.sum() for site in sites.values()) == sum(map(len, expected.values()))
    for (layer, matmul, expert), rows in expected.items():
        site = sites[layer, matmul]
        assert site.tokens[expert] == len(rows)
        bounds = [site.low[expert], site.high[expert]]
        np.testing.assert_allclose(bounds, rows.aminmax(), rtol=1e-3, atol=1e-6)
        if matmul == "down_proj":
            squares = site.channels.hessian.squares[expert]
            np.testing.assert_allclose(squares, rows.square().sum(0), rtol=1e-2, atol=1e-6)
            assert site.channels.hessian.tokens[expert] == len(rows)


@pytest.mark.parametrize("kind", KINDS)
def test_both_matmuls_take_what_they_take_in_transformers(kind, tmp_path):
    folder = write_model(tmp_path, kind)
    assert_experts_agree(observed_in_vllm(folder), expert_inputs(folder, SAMPLES))


@pytest.mark.usefixtures("forked_tp_workers")
@pytest.mark.parametrize("kind", ["gpt_oss", "nemotron_h", "llama4_text"])
def test_each_expert_parallel_rank_observes_only_its_own_experts(kind, tmp_path):
    folder = write_model(tmp_path, kind)
    ranks = observed_in_vllm(folder, ranks=2)
    assert_experts_agree(ranks, expert_inputs(folder, SAMPLES))
    site = next(name for name in ranks[0] if name.endswith(".experts.down_proj"))
    assert [rank[site].tokens.nonzero()[0].tolist() for rank in ranks] == [[0, 1], [2, 3]]
