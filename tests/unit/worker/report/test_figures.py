import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from quantcal_api.spec import KvSearch
from quantcal_worker.report.calibration import read_figures
from quantcal_worker.statistics.channels import Channels
from quantcal_worker.storage import Folder
from tests.support.calibrations import cache, experts, linear, write_calibration, write_folder
from tests.support.search import search_errors

KEYS = "model.layers.0.self_attn.attn.k_cache"
VALUES = "model.layers.0.self_attn.attn.v_cache"


def test_layers_are_in_numeric_order_with_the_draft_last_even_if_it_repeats_a_name(tmp_path):
    seen = [
        linear("model.layers.10.mlp.down_proj", -7, 2),
        linear("model.layers.2.mlp.down_proj", -1, 3),
        linear("mtp/model.layers.2.mtp_block.mlp.down_proj", -1, 5),
        linear("lm_head", -1, 9),
    ]
    figures = read_figures(write_calibration(tmp_path, seen, samples=3, tokens=70), None)

    assert (figures.samples, figures.tokens, figures.starved, figures.kv) == (3, 70, None, None)
    assert [(layer.number, layer.draft, layer.peaks) for layer in figures.layers] == [
        (2, False, {"mlp.down_proj": 3}),
        (10, False, {"mlp.down_proj": 7}),
        (2, True, {"mlp.down_proj": 5}),
    ]


def test_layers_are_found_under_any_name(tmp_path):
    seen = [linear("transformer.h.3.attn.c_attn", -1, 2)]
    (layer,) = read_figures(write_calibration(tmp_path, seen), None).layers

    assert (layer.name, layer.number, layer.peaks) == ("transformer.h.3", 3, {"attn.c_attn": 2})


def test_an_expert_with_no_token_or_fewer_than_100_is_starved(tmp_path):
    seen = [
        experts("model.layers.0.mlp.experts.gate_up_proj", [0, 99, 100], peak=2),
        experts("model.layers.0.mlp.experts.down_proj", [0, 99, 100], peak=4),
        experts("mtp/model.layers.1.mtp_block.mlp.experts.down_proj", [1, 500, 500]),
    ]
    figures = read_figures(write_calibration(tmp_path, seen), None)

    assert [layer.expert_tokens for layer in figures.layers] == [[0, 99, 100], [1, 500, 500]]
    assert figures.layers[0].peaks == {"mlp.experts.gate_up_proj": 2, "mlp.experts.down_proj": 4}
    assert (figures.starved.unrouted, figures.starved.scarce) == (1, 2)


def test_angelslims_folder_gives_ranges_without_the_sites_that_saw_nothing(tmp_path):
    layer, routed = "model.layers.0", "model.layers.0.mlp.experts.routed_experts"
    ranges = {
        "activation_stats.json": {
            KEYS: {"min": [-1.0, -6.0], "max": [2.0, 3.0]},
            VALUES: {"min": [-1.0, math.inf], "max": [2.0, -math.inf]},
            f"{layer}.mlp.gate": {"min": math.inf, "max": -math.inf},
        },
        "moe_expert_stats.json": {
            f"{routed}.0.down_proj": {"min": -0.5, "max": 0.25},
            f"{routed}.1.down_proj": {"min": 1.0, "max": 1.0},
        },
    }
    folder = write_folder(tmp_path, {name: json.dumps(ranges[name]).encode() for name in ranges})
    figures = read_figures(folder, KvSearch())

    assert figures.layers[0].peaks == {"self_attn.attn.k_cache": 6, "mlp.experts.down_proj": 0.5}
    assert (figures.samples, figures.tokens, figures.starved, figures.kv) == (None,) * 4


def test_the_kv_error_is_relative_to_the_tensors_sum_of_squares(tmp_path):
    # The base scale is 2. At 0.25 times that, 448 is clipped to 224, and 17 rounds to 16 always.
    search = KvSearch(min_multiplier=0.25, max_multiplier=1, steps=2)
    folder = write_calibration(tmp_path, [cache(KEYS, [[-448, 17, -17]])], search=search)
    kv = read_figures(folder, search).kv

    squares = 448**2 + 2 * 17**2
    clipped, rounded = math.sqrt((224**2 + 2) / squares), math.sqrt(2 / squares)
    (curve,) = kv.curves
    assert kv.multipliers == pytest.approx([0.25, 1])
    assert curve.errors == pytest.approx([clipped, rounded], rel=1e-4)
    assert (curve.side, curve.chosen) == ("k", [1])
    assert [curve.chosen_error, curve.unsearched_error] == pytest.approx([rounded] * 2, rel=1e-4)


@pytest.mark.parametrize("granularity", ["per-tensor", "per-head"])
def test_the_kv_curve_equals_quantizing_every_value(tmp_path, granularity):
    heads = torch.randn(2, 500, generator=torch.Generator().manual_seed(0))
    heads = (heads * torch.tensor([[1], [7]])).bfloat16()
    search = KvSearch(steps=7)
    folder = write_calibration(tmp_path, [cache(VALUES, heads)], granularity, search)
    (curve,) = read_figures(folder, search).kv.curves

    parts = heads if granularity == "per-head" else [heads]
    tried = [search_errors(part, float(part.abs().max()), search.model_dump()) for part in parts]
    errors = np.array([list(each.values()) for each in tried]) / float(heads.float().norm()) ** 2
    assert curve.errors == pytest.approx(np.sqrt(errors.sum(axis=0)), rel=1e-4)
    assert curve.chosen == pytest.approx([min(each, key=each.get) for each in tried])
    assert curve.chosen_error == pytest.approx(np.sqrt(errors.min(axis=1).sum()), rel=1e-4)


def test_without_a_search_the_default_candidates_are_shown_and_none_is_chosen(tmp_path):
    seen = [cache(KEYS, [[1, 3]]), cache(VALUES, [[0, 0]])]
    kv = read_figures(write_calibration(tmp_path, seen), None).kv

    assert len(kv.multipliers) == 50
    assert [kv.multipliers[0], kv.multipliers[-1]] == pytest.approx([0.8, 16])
    assert [(each.site, each.chosen, each.chosen_error) for each in kv.curves] == [(KEYS, [], None)]


def test_a_long_search_is_drawn_with_fewer_points(tmp_path):
    search = KvSearch(steps=1000)
    folder = write_calibration(tmp_path, [cache(KEYS, [[1, 3]])], search=search)

    assert len(read_figures(folder, search).kv.multipliers) == 64


def test_the_channels_are_not_read(tmp_path, monkeypatch):
    wide = Channels(np.ones(1_000_000, np.float32), None)
    seen = replace(linear("model.layers.0.mlp.down_proj", -1, 2), channels=wide)
    folder = write_calibration(tmp_path, [seen])
    lengths = []
    for name in ("read", "read_range"):

        def counted(*arguments, read=getattr(Folder, name)):  # noqa: B008
            lengths.append(len(content := read(*arguments)))
            return content

        monkeypatch.setattr(Folder, name, counted)

    assert read_figures(folder, None).layers[0].peaks == {"mlp.down_proj": 2}
    assert sum(lengths) < 5000
