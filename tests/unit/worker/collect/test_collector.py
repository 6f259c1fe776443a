import gc
from functools import reduce
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

from quantcal_worker.collect import torch_kernels
from quantcal_worker.collect.collector import Collector, Share
from quantcal_worker.collect.heads import heads_of_rank
from quantcal_worker.statistics import codec
from quantcal_worker.statistics.observation import Kind, Site, merge
from tests.support.caches import HEADS, WIDTH, keys, observed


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


def test_the_collector_holds_as_much_after_1000_batches_as_after_10():
    def held_after(batches):
        sites = [Site("k", Kind.KV, HEADS, WIDTH, "bfloat16"), Site("e", Kind.EXPERTS, 4)]
        shares = [Share(site, range(site.slots)) for site in [*sites, Site("x", Kind.LINEAR)]]
        collector = Collector(shares, torch.device("cpu"), torch_kernels)
        collector.begin(histograms=True)
        for seed in range(batches):
            values = keys(4, seed)
            collector.hold(values)
            collector.see_rows("x", values)
            collector.see_routed("e", values, torch.arange(16)[:, None] % 4)
            collector.release()
            collector.see_heads("k", values)
        assert collector.read()["x"].tokens == 16 * batches
        return reachable(collector)

    assert held_after(1000) == held_after(10)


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
    shares = [Share(Site(name, Kind.LINEAR), range(1)) for name in ("held", "other")]
    collector, held, other = Collector(shares, torch.device("cpu"), kernels), keys(9), keys(9, 1)
    collector.hold(held)
    collector.see_rows("held", held)
    collector.see_rows("other", other)
    assert widths == [2, WIDTH]
    assert [seen.high for seen in collector.read().values()] == [
        held.max().item(),
        other.max().item(),
    ]
