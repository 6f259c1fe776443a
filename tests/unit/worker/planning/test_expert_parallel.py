"""What parallelism.expertParallel changes in a plan. The engine tier runs it."""

import pytest

from quantcal_worker.common.errors import StageError
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.tensor_parallel import check_tensor_parallel, working_sizes
from quantcal_worker.stages.check import check
from tests.support.jobs import load_spec
from tests.support.models import write_tiny_model
from tests.support.written import PLAIN

BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
ATTENTION = {"num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128}
MINIMAX_M2 = ATTENTION | BLOCKS | {"num_local_experts": 256, "intermediate_size": 1536}


@pytest.mark.parametrize(
    ("config", "sliced", "whole"),
    [
        # vLLM cuts the experts' blocks finer, or pads them.
        (MINIMAX_M2, [1, 2, 4, 8, 16, 24, 48], [1, 2, 4, 8, 16]),
        (ATTENTION | {"num_experts": 4, "moe_intermediate_size": 16}, [1, 2, 4, 8, 16], [1, 2, 4]),
        (ATTENTION | {"num_experts": 8, "moe_intermediate_size": 6}, [1, 2], [1, 2, 4, 8]),
        (
            ATTENTION | {"num_experts": 8, "moe_intermediate_size": 6, "n_shared_experts": 2},
            [1, 2],
            [1, 2, 4],
        ),
    ],
)
def test_the_number_of_experts_must_divide_in_place_of_their_width(config, sliced, whole):
    assert working_sizes(ModelConfig(config), 1) == sliced
    assert working_sizes(ModelConfig(config), 1, expert_parallel=True) == whole


def test_a_refusal_names_the_switch_that_would_help():
    narrow = ATTENTION | {"num_experts": 8, "moe_intermediate_size": 4}
    with pytest.raises(StageError, match=r"1, 2, 4, or 8 with parallelism.expertParallel$"):
        check_tensor_parallel(ModelConfig(narrow), 8)


def test_whole_experts_need_not_split_into_groups(quantcal, job, model):
    write_tiny_model(model, "qwen3_moe")
    quantization = {"scheme": "w4a16", "groupSize": 128, "ignore": ["self_attn"]} | PLAIN

    def shown(**parallelism):
        return quantcal("plan", job(quantization=quantization, parallelism=parallelism)).stdout

    assert "served at TP=1\n" in shown()
    assert "served at TP=1, 2, 4 with expert parallelism\n" in shown(expertParallel=True)


def test_stored_work_is_not_shared_with_a_job_that_slices_experts(job, model):
    write_tiny_model(model, "qwen3_moe")
    sliced, whole = (
        check(load_spec(job(parallelism={"tensorParallel": 2, "expertParallel": setting}))).plan
        for setting in (False, True)
    )
    assert sliced.fingerprint != whole.fingerprint
    assert sliced.request != whole.request
