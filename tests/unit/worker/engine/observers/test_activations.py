import gc
from functools import reduce
from types import ModuleType

import numpy as np
import pytest
import torch

from quantcal_worker.calibration.checks import check_unit
from quantcal_worker.engine.observers import torch_kernels
from quantcal_worker.engine.observers.activations import ActivationObserver
from quantcal_worker.engine.observers.channels import ChannelShard
from quantcal_worker.engine.observers.tally import SiteShard
from quantcal_worker.plan.types import Unit
from quantcal_worker.statistics import codec
from quantcal_worker.statistics.observation import Kind, Site, merge
from tests.unit.worker.caches import HEADS, WIDTH, keys, observed


def test_ranges_and_counts_are_those_of_the_values_with_no_trace_of_the_warm_up():
    values = keys(50)
    seen = observed(values[:20], values[20:])["k"]
    assert seen.low.tolist() == values.amin((0, 2)).tolist()
    assert seen.high.tolist() == values.amax((0, 2)).tolist()
    assert seen.tokens.tolist() == [50] * HEADS
    patterns, counts = np.unique(values[:, 2].view(torch.uint16).numpy(), return_counts=True)
    assert seen.histogram.of_slot(2).bins.tolist() == patterns.tolist()
    assert seen.histogram.of_slot(2).counts.tolist() == counts.tolist()


def test_merging_units_or_ranks_in_any_order_gives_the_bytes_of_one_pass():
    batches = [keys(30, seed) for seed in range(3)]
    whole = codec.encode(observed(*batches))
    by_unit = [observed(batch) for batch in batches]
    by_rank = [observed(*batches, heads=heads) for heads in (range(2), range(2, 4))]
    for parts in (by_unit, by_unit[::-1], by_rank, by_rank[::-1]):
        stored = (codec.decode(codec.encode(part)) for part in parts)
        assert codec.encode(reduce(merge, stored)) == whole


def test_the_observer_holds_as_much_after_50_batches_as_after_2():
    def held_after(batches):
        sites = [Site("k", Kind.KV, HEADS, WIDTH, "bfloat16"), Site("e", Kind.EXPERTS, 4)]
        shards = [SiteShard(site, range(site.slots)) for site in [*sites, Site("x", Kind.LINEAR)]]
        observer = ActivationObserver(shards, torch.device("cpu"), torch_kernels)
        observer.begin(histograms=True)
        for seed in range(batches):
            values = keys(4, seed)
            observer.hold(values)
            observer.observe_rows("x", values)
            observer.observe_routed("e", values, torch.arange(16)[:, None] % 4)
            observer.release()
            observer.observe_heads("k", values)
        assert observer.end()()["x"].tokens == 16 * batches
        return reachable(observer)

    assert held_after(50) == held_after(2)


def reachable(root):
    """How many objects `root` keeps alive, and the bytes of the tensors among them."""
    found, queue = {}, [root]
    while queue:
        item = queue.pop()
        if id(item) not in found and not isinstance(item, ModuleType | type | int | float):
            found[id(item)] = item
            queue += gc.get_referents(item)
    return len(found), sum(item.nbytes for item in found.values() if torch.is_tensor(item))


class CountingKernels:
    """Records the width of each tensor that a kernel reads."""

    def __init__(self):
        self.widths = []

    def __getattr__(self, name):
        def counted(values, *arguments):
            self.widths.append(values.shape[1])
            return getattr(torch_kernels, name)(values, *arguments)

        return counted


@pytest.mark.parametrize("channels", [None, ChannelShard()])
def test_each_tensor_is_read_once_and_another_is_not_taken_for_the_held_one(channels):
    sites = [Site("shared", Kind.LINEAR), Site("routed", Kind.EXPERTS), Site("other", Kind.LINEAR)]
    kernels, (held, other) = CountingKernels(), (keys(9, seed).flatten(0, 1) for seed in (0, 1))
    shards = [SiteShard(site, range(1), channels=channels) for site in sites]
    observer = ActivationObserver(shards, torch.device("cpu"), kernels)
    observer.hold(held, channels=bool(channels))
    observer.observe_rows("shared", held)
    observer.observe_routed("routed", held, torch.zeros(len(held), 1, dtype=torch.int32))
    observer.observe_rows("other", other)
    assert kernels.widths == [WIDTH, 2, 2, WIDTH]
    for seen, values in zip(observer.end()().values(), (held, held, other), strict=True):
        assert (seen.low, seen.high) == (values.min().item(), values.max().item())
        if channels:
            assert seen.channels.amax.tolist() == values.abs().amax(0).tolist()


@pytest.mark.parametrize("pieces", [[23], [1, 2, 9, 11], [5, 5, 13]])
def test_the_products_are_of_every_fifth_token_however_the_tokens_arrive(pieces):
    values = torch.randn(23, 8, generator=torch.Generator().manual_seed(0))
    shard = SiteShard(Site("x", Kind.LINEAR), range(1), channels=ChannelShard())
    observer = ActivationObserver([shard], torch.device("cpu"), torch_kernels)
    observer.begin(histograms=False, hessian=True, start=3, stride=5)
    for piece in values.split(pieces):
        observer.observe_rows("x", piece)
    seen, taken = observer.end()()["x"], values[[3, 8, 13, 18]]
    np.testing.assert_allclose(
        seen.channels.hessian.mean_blocks()[0], taken.T @ taken / 4, atol=1e-4
    )
    assert seen.channels.amax.tolist() == values.abs().amax(0).tolist()
    assert seen.tokens.tolist() == [23]
    unit = Unit(index=0, batches=[[23]], histograms=False, moments=True)
    check_unit({"x": seen}, unit.replace(moment_start=3, moment_stride=5))
