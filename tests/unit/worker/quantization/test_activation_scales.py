"""Scales from JSON as AngelSlim leaves it. The expected values are worked out by hand."""

import json
import math

import pytest
import torch

from quantcal_api.spec import Storage
from quantcal_worker.common.errors import StageError
from quantcal_worker.quantization.activation_scales import input_amax, kv_scale
from quantcal_worker.quantization.scaling import round_up
from quantcal_worker.statistics.ranges import Ranges
from quantcal_worker.storage import Folder

ATTENTION, EXPERTS = "model.layers.0.self_attn", "model.layers.0.mlp.experts"
KEYS = f"{ATTENTION}.attn.k_cache"
HEADS = {KEYS: {"min": [-448, -1, 0], "max": [2, 112, 0]}}


@pytest.fixture
def load(tmp_path):
    def write_and_load(**files):
        for name, content in ({"activation_stats": {}} | files).items():
            text = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / f"{name}.json").write_text(text)
        return Ranges.load(Folder.open(str(tmp_path), Storage()))

    return write_and_load


def keys(scales, per_head):
    return kv_scale(scales, ATTENTION, "k", per_head=per_head).tolist()


def test_one_scale_for_all_heads_is_the_largest_that_was_measured(load):
    scales = load(activation_stats={KEYS: {"min": [-224, -1, 0], "max": [2, 112, 0]}})

    assert keys(scales, per_head=True) == [[[0.5]], [[0.25]], [[1.0]]]
    assert keys(scales, per_head=False) == [0.5]


def test_a_searched_scale_wins_and_is_rounded_only_upward(load):
    tuned = {f"{ATTENTION}.k_cache.head_1.scale": 2 + 2**-10}
    scales = load(activation_stats=HEADS, kv_cache_tuned_scales_per_head=tuned)

    assert keys(scales, per_head=False) == [2 + 2**-10]
    assert round_up(torch.tensor([2 + 2**-10]), torch.bfloat16).tolist() == [2 + 2**-6]


def test_the_heads_of_a_draft_with_one_range_share_it(load):
    draft = {"model.layers.2.mtp_block.self_attn.attn.k_cache": {"min": -896, "max": 1}}
    scales = load(activation_stats=HEADS, mtp_activation_stats=draft)

    found = kv_scale(scales, "model.layers.2.self_attn", "k", per_head=True)
    assert found.flatten().tolist() == [2, 2, 2]


@pytest.mark.parametrize("unseen", [(1.0, 1.0), (math.inf, -math.inf), None])
@pytest.mark.parametrize("holder", [EXPERTS, f"{EXPERTS}.routed_experts"])
def test_an_expert_without_a_range_takes_its_layer_s(load, unseen, holder):
    ranges = {"down_proj": (-9, 4), "0.down_proj": (-2, 3), "1.down_proj": unseen}
    scales = load(
        moe_expert_stats={
            f"{holder}.{key}": {"min": ends[0], "max": ends[1]}
            for key, ends in ranges.items()
            if ends
        }
    )

    assert [input_amax(scales, f"{EXPERTS}.{e}.down_proj") for e in (0, 1)] == [3, 9]


def test_another_module_without_a_range_gets_no_scale(load):
    scales = load(activation_stats={"o_proj": {"min": 1.0, "max": 1.0}})

    with pytest.raises(StageError, match="no range for o_proj"):
        input_amax(scales, "o_proj")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"a": {"min": 0,', "not valid JSON"),
        ([], "valid dictionary"),
        ({"a": {"min": 0}}, "a: needs `min` and `max`"),
        ({"a": {"min": "0", "max": "1"}}, "a: needs `min` and `max`"),
        ({KEYS: {"min": [0], "max": [1, 2]}}, "two lists of one length"),
        ({"a": {"min": [0], "max": [1]}}, "only K and V"),
        ({"a": {"min": math.nan, "max": 1}}, "a: nan to 1.0 is not a finite range"),
        ({"a": {"min": 0, "max": math.inf}}, "not a finite range"),
    ],
)
def test_malformed_json_is_refused_by_file_and_key(load, content, words):
    with pytest.raises(StageError, match=rf"activation_stats\.json: .*{words}"):
        load(activation_stats=content)


def test_a_searched_scale_must_be_positive(load):
    with pytest.raises(StageError, match=r"tuned_scales\.json: a: .*greater than 0"):
        load(kv_cache_tuned_scales={"a": 0})
