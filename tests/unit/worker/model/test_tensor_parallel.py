import pytest

from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.tensor_parallel import heads_of_rank, working_sizes


@pytest.mark.parametrize(
    ("total", "ranks", "expected"),
    [
        (8, 1, [range(8)]),
        (8, 4, [range(2), range(2, 4), range(4, 6), range(6, 8)]),
        (2, 4, [range(1), range(0), range(1, 2), range(0)]),
        (1, 2, [range(1), range(0)]),
    ],
)
def test_each_head_belongs_to_one_rank(total, ranks, expected):
    local = max(1, total // ranks)
    assert [heads_of_rank(total, local, rank, ranks) for rank in range(ranks)] == expected


BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
QWEN3_NEXT = {
    "model_type": "qwen3_next",
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "num_experts": 512,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "linear_num_key_heads": 16,
}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        # Gemma 3 4B has 8 heads, which its config leaves to transformers.
        ({"model_type": "gemma3", "text_config": {"intermediate_size": 10240}}, [1, 2, 4, 8]),
        (
            {"model_type": "gpt_oss", "num_attention_heads": 64, "num_key_value_heads": 8},
            [1, 2, 4, 8],
        ),
        (QWEN3_NEXT, [1, 2, 4, 8, 16]),
        (QWEN3_NEXT | BLOCK_FP8, [1, 2, 4]),
    ],
)
def test_the_sizes_that_suit_a_published_config(config, expected):
    assert working_sizes(ModelConfig(config), asked=1) == expected
