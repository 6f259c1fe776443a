from functools import reduce

import numpy as np
import pytest
import torch

from quantcal_api.spec import Storage
from quantcal_worker.common.errors import StageError
from quantcal_worker.engine.observers import channels, torch_kernels
from quantcal_worker.engine.observers.activations import ActivationObserver
from quantcal_worker.engine.observers.tally import SiteShard
from quantcal_worker.statistics import codec
from quantcal_worker.statistics.channel_file import ChannelFile
from quantcal_worker.statistics.observation import Kind, Observation, Site, merge
from quantcal_worker.storage import Folder
from tests.support.channels import assert_stats_agree, observation_of, unseen

LINEAR = "model.layers.0.mlp.down_proj"
GATE_UP, DOWN = (f"model.layers.0.mlp.experts.{name}_proj" for name in ("gate_up", "down"))


def inputs(tokens, width, seed=0):
    """Correlated channels of very different sizes, of which one is dead."""
    generator = torch.Generator().manual_seed(seed)
    own, common, sizes = (
        torch.randn(shape, generator=generator) for shape in ((tokens, width), (tokens, 1), width)
    )
    return (own + common) * (2 * sizes).exp() * (torch.arange(width) != 1)


@pytest.fixture
def stored(tmp_path):
    """Takes observations the whole way: through partial results and the merge, to the reader."""

    def store(*seen):
        partials = (codec.decode(codec.encode({each.site.name: each})) for each in seen)
        (tmp_path / "statistics.safetensors").write_bytes(codec.encode(reduce(merge, partials)))
        return ChannelFile(Folder.open(str(tmp_path), Storage()))

    return store


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("width", "block"), [(256, 128), (576, 96), (24, 24), (131, 1)])
def test_amax_covers_every_unit_and_the_hessian_the_first_16(stored, dtype, width, block):
    units = [inputs(20 + n, width, n).to(dtype) for n in range(18)]
    seen = (observation_of(LINEAR, unit, moments=n < 16) for n, unit in enumerate(units))
    stats = stored(*seen).read(LINEAR)
    assert stats.hessian_blocks.shape == (width // block, block, block)
    assert {array.dtype for array in (stats.amax, stats.mean_square, stats.hessian_blocks)} == {
        np.dtype("float32")
    }
    # Each of the 16 sums rounds the correlations by up to half a step.
    summed = sum(map(len, units[:16]))
    assert_stats_agree(stats, torch.cat(units), summed, tolerance=16 * 2**-16)


def test_the_ranks_columns_are_joined_and_no_block_crosses_a_shard(stored):
    first, second = inputs(50, 192), inputs(30, 192, 1)
    units = (
        reduce(
            Observation.merge,
            (
                codec.decode(codec.encode({LINEAR: seen}))[LINEAR]
                for rank, columns in enumerate(values.chunk(3, dim=1))
                for seen in [observation_of(LINEAR, columns, moments=values is first, rank=rank)]
            ),
        )
        for values in (first, second)
    )
    stats = stored(*units).read(LINEAR)
    assert stats.hessian_blocks.shape == (3, 64, 64)
    assert_stats_agree(stats, torch.cat([first, second]), 50)


def test_the_experts_first_input_counts_each_token_once(stored):
    values, ids = inputs(40, 64), torch.tensor([[0, 2], [1, 2]]).repeat(20, 1)
    stats = stored(observation_of(GATE_UP, values, ids, 4)).read(GATE_UP)
    assert_stats_agree(stats, values, 40)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_each_expert_has_its_own_mean_square_without_padding_or_overflow(stored, dtype):
    values = (1000 * torch.randn(60, 16, generator=torch.Generator().manual_seed(0))).to(dtype)
    ids = torch.tensor([0, 3, 3, -1, 1, 0]).repeat(10)
    values[ids < 0] = torch.nan
    late = observation_of(DOWN, values, ids, 4, moments=False)
    stats = stored(observation_of(DOWN, values, ids, 4), late).read(DOWN)
    assert (stats.amax, stats.hessian_blocks, late.channels) == (None, None, None)
    assert stats.tokens.tolist() == [20, 10, 0, 20]
    assert not stats.mean_square[2].any()
    for expert in (0, 1, 3):
        expected = values[ids == expert].double().square().mean(0)
        np.testing.assert_allclose(stats.mean_square[expert], expected, rtol=1e-5)


def test_a_held_tensor_gives_its_channels_and_not_its_extremes(stored):
    values = inputs(30, 32)
    shard = SiteShard(Site(LINEAR, Kind.LINEAR), range(1), channels=channels.ChannelShard())
    observer = ActivationObserver([shard], torch.device("cpu"), torch_kernels)
    observer.observe_rows(LINEAR, 100 * values)
    observer.begin(histograms=False, hessian=True)
    observer.hold(values)
    observer.observe_rows(LINEAR, values)
    assert_stats_agree(stored(observer.end()()[LINEAR]).read(LINEAR), values, 30)


def test_a_drafts_site_is_read_by_its_name_in_the_checkpoint_and_never_hides_the_main_models(
    stored,
):
    main, draft = inputs(9, 8), inputs(9, 8, 1)
    file = stored(
        observation_of(LINEAR, main),
        observation_of(f"mtp/{LINEAR}", draft),
        observation_of("mtp/model.layers.2.mtp_block.mlp.down_proj", draft),
    )
    assert_stats_agree(file.read(LINEAR), main, 9)
    assert_stats_agree(file.read("model.layers.2.mlp.down_proj"), draft, 9)


def test_the_reader_is_empty_without_the_file_or_the_statistics(tmp_path, stored):
    assert LINEAR not in ChannelFile(Folder.open(str(tmp_path / "absent"), Storage()))
    assert LINEAR not in stored(unseen(Site(LINEAR, Kind.LINEAR)))


def test_the_reader_refuses_a_file_that_is_cut_short(tmp_path, stored):
    stored(observation_of(LINEAR, inputs(9, 8)))
    file = tmp_path / "statistics.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(StageError, match=r"statistics\.safetensors has .* bytes"):
        ChannelFile(Folder.open(str(tmp_path), Storage()))
