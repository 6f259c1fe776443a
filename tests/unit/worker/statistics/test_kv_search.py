import pytest
import torch

from quantcal_api.spec import KvSearch
from quantcal_worker.statistics.kv_search import search_per_head, search_per_tensor
from tests.support.jobs import SEARCH
from tests.support.search import search_errors
from tests.unit.worker.caches import keys, observed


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
