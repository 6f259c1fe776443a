from functools import reduce

import numpy as np
import pytest
import safetensors.numpy
import torch

from quantcal_api.outcome import Cause
from quantcal_api.spec import Storage
from quantcal_worker.collect import channels, torch_kernels
from quantcal_worker.collect.collector import Collector, Share
from quantcal_worker.errors import StageError
from quantcal_worker.planning.plan import Unit
from quantcal_worker.statistics import codec, tensor_file
from quantcal_worker.statistics.channel_file import ChannelFile
from quantcal_worker.statistics.checks import check_unit
from quantcal_worker.statistics.observation import Kind, Observation, Site, merge
from quantcal_worker.storage import Folder
from tests.support.channels import assert_profile_agrees, observation_of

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
def test_peaks_cover_every_unit_and_moments_the_first(stored, dtype, width, block):
    units = [inputs(20 + n, width, n).to(dtype) for n in range(18)]
    seen = (observation_of(LINEAR, unit, moments=n < 16) for n, unit in enumerate(units))
    profile = stored(*seen).read(LINEAR)
    assert profile.blocks.shape == (width // block, block, block)
    assert {array.dtype for array in (profile.peaks, profile.energy, profile.blocks)} == {
        np.dtype("float32")
    }
    # Each of the 16 sums rounds the correlations by up to half a step.
    summed = sum(map(len, units[:16]))
    assert_profile_agrees(profile, torch.cat(units), summed, tolerance=16 * 2**-16)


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
    profile = stored(*units).read(LINEAR)
    assert profile.blocks.shape == (3, 64, 64)
    assert_profile_agrees(profile, torch.cat([first, second]), 50)


def test_the_experts_first_input_counts_each_token_once(stored):
    values, ids = inputs(40, 64), torch.tensor([[0, 2], [1, 2]]).repeat(20, 1)
    profile = stored(observation_of(GATE_UP, values, ids, 4)).read(GATE_UP)
    assert_profile_agrees(profile, values, 40)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-2)])
def test_each_expert_has_its_own_energy_without_padding_or_overflow(
    stored, monkeypatch, dtype, tolerance
):
    monkeypatch.setattr(channels, "_VALUES_AT_ONCE", 7 * 16)
    values = (1000 * torch.randn(60, 16, generator=torch.Generator().manual_seed(0))).to(dtype)
    ids = torch.tensor([0, 3, 3, -1, 1, 0]).repeat(10)
    values[ids < 0] = torch.nan
    late = observation_of(DOWN, values, ids, 4, moments=False)
    profile = stored(observation_of(DOWN, values, ids, 4), late).read(DOWN)
    assert (profile.peaks, profile.blocks, late.channels) == (None, None, None)
    assert profile.tokens.tolist() == [20, 10, 0, 20]
    assert not profile.energy[2].any()
    for expert in (0, 1, 3):
        expected = values[ids == expert].double().square().mean(0)
        np.testing.assert_allclose(profile.energy[expert], expected, rtol=tolerance)


def test_a_held_tensor_gives_its_channels_and_not_its_extremes(stored):
    values = inputs(30, 32)
    share = Share(Site(LINEAR, Kind.LINEAR), range(1), channels=channels.ChannelShare())
    collector = Collector([share], torch.device("cpu"), torch_kernels)
    collector.see_rows(LINEAR, 100 * values)
    collector.begin(histograms=False, moments=True)
    collector.hold(values)
    collector.see_rows(LINEAR, values)
    assert_profile_agrees(stored(collector.read()[LINEAR]).read(LINEAR), values, 30)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e30])
def test_a_value_or_a_square_that_is_not_finite_fails_the_unit_by_name(value):
    values = inputs(8, 16)
    values[3, 5] = value
    unit = Unit(index=0, batches=[[8]], histograms=False, moments=True)
    with pytest.raises(StageError, match=LINEAR) as raised:
        check_unit({LINEAR: observation_of(LINEAR, values)}, unit)
    assert raised.value.cause is Cause.NOT_FINITE


def test_a_padded_token_among_the_experts_first_input_fails_the_unit_by_name():
    seen = observation_of(GATE_UP, inputs(3, 16), torch.tensor([[0, 1], [1, 2], [-1, -1]]))
    with pytest.raises(StageError, match=f"{GATE_UP} summed its channels over 3 tokens"):
        check_unit({GATE_UP: seen}, Unit(index=0, batches=[[2]], histograms=False, moments=True))


def test_a_drafts_site_is_read_by_its_name_in_the_checkpoint_and_never_hides_the_main_models(
    stored,
):
    main, draft = inputs(9, 8), inputs(9, 8, 1)
    file = stored(
        observation_of(LINEAR, main),
        observation_of(f"mtp/{LINEAR}", draft),
        observation_of("mtp/model.layers.2.mtp_block.mlp.down_proj", draft),
    )
    assert_profile_agrees(file.read(LINEAR), main, 9)
    assert_profile_agrees(file.read("model.layers.2.mlp.down_proj"), draft, 9)


def test_the_reader_is_empty_without_the_file_or_the_statistics(tmp_path, stored):
    assert LINEAR not in ChannelFile(Folder.open(str(tmp_path / "absent"), Storage()))
    assert LINEAR not in stored(Observation.empty(Site(LINEAR, Kind.LINEAR)))


def test_the_reader_refuses_a_file_that_is_cut_short(tmp_path, stored):
    stored(observation_of(LINEAR, inputs(9, 8)))
    file = tmp_path / "statistics.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(StageError, match=r"statistics\.safetensors has .* bytes"):
        ChannelFile(Folder.open(str(tmp_path), Storage()))


def test_the_file_has_the_bytes_that_the_library_writes():
    types = ("u1", "i2", "u2", "i4", "u4", "f4", "i8", "u8")
    arrays = {f"{name}:{t}": np.arange(6, dtype=t).reshape(2, 3) for t in types for name in "ba"}
    arrays["empty"], metadata = np.empty((3, 0), np.int16), {"sites": '[{"name": "a"}]'}
    content = safetensors.numpy.save(arrays, metadata)
    assert tensor_file.pack(arrays, metadata) == content
    np.testing.assert_equal(tensor_file.unpack(content), (arrays, metadata))
