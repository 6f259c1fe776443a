import gc
from functools import reduce
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

from quantcal_api.spec import KvSearch
from quantcal_worker.collect import torch_kernels
from quantcal_worker.collect.collector import Collector, Share
from quantcal_worker.collect.heads import heads_of_rank
from quantcal_worker.statistics import codec
from quantcal_worker.statistics.kv_search import search_per_head, search_per_tensor
from quantcal_worker.statistics.observation import Kind, Site, merge
from tests.support.jobs import SEARCH
from tests.support.search import search_errors

HEADS, WIDTH = 4, 16


def keys(tokens, seed=0, dtype=torch.bfloat16):
    values = torch.randn(tokens, HEADS, WIDTH, generator=torch.Generator().manual_seed(seed))
    return (values * torch.tensor([0.01, 1, 3, 40])[:, None]).to(dtype)


def observed(*batches, heads=range(HEADS)):
    pattern_type = "float16" if batches[0].dtype == torch.float16 else "bfloat16"
    share = Share(Site("k", Kind.KV, HEADS, WIDTH, pattern_type), heads)
    collector = Collector([share], torch.device("cpu"), torch_kernels)
    collector.see_heads("k", torch.full((3, len(heads), WIDTH), 1e4))  # A warm-up pass.
    collector.begin(histograms=True)
    for batch in batches:
        collector.see_heads("k", batch[:, heads.start : heads.stop])
    return collector.read()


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(4))
def test_the_search_chooses_what_brute_force_does(dtype, seed):
    values = keys(300, seed, dtype)
    seen, search = observed(values)["k"], KvSearch.model_validate(SEARCH)
    choices = [search_per_tensor(seen, search), *search_per_head(seen, search)]
    for choice, raw in zip(choices, [values, *values.unbind(1)], strict=True):
        amax = float(raw.abs().max())
        errors = search_errors(raw, amax, SEARCH)
        best = min(errors, key=errors.get)
        assert choice.multiplier == pytest.approx(best)
        assert choice.scale == pytest.approx(2 * amax / 448 * best)


def test_a_cache_of_zeros_ties_and_takes_the_first_multiplier():
    choice = search_per_tensor(observed(keys(5) * 0)["k"], KvSearch())
    assert (choice.multiplier, choice.scale) == pytest.approx((0.8, 0.8e-8), rel=1e-9, abs=0)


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
