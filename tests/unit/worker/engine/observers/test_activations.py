import gc
from functools import reduce
from types import ModuleType, SimpleNamespace

import numpy as np
import torch

from quantcal_worker.engine.observers import torch_kernels
from quantcal_worker.engine.observers.activations import ActivationObserver, SiteShard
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
        assert observer.read()["x"].tokens == 16 * batches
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


def test_a_held_tensor_is_read_once_and_another_is_not_taken_for_it():
    widths = []

    def observe_rows(values, bounds):
        widths.append(values.shape[1])
        torch_kernels.observe_rows(values, bounds)

    kernels = SimpleNamespace(observe_rows=observe_rows, row_extremes=torch_kernels.row_extremes)
    shards = [SiteShard(Site(name, Kind.LINEAR), range(1)) for name in ("held", "other")]
    observer = ActivationObserver(shards, torch.device("cpu"), kernels)
    held, other = keys(9), keys(9, 1)
    observer.hold(held)
    observer.observe_rows("held", held)
    observer.observe_rows("other", other)
    assert widths == [2, WIDTH]
    assert [seen.high for seen in observer.read().values()] == [
        held.max().item(),
        other.max().item(),
    ]
