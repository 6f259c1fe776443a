"""How samples are cut into units."""

import pytest

from quantcal_worker.planning.units import cut_into_units, with_moments


def test_units_keep_the_order_end_where_the_search_does_and_shrink_at_the_end():
    units = cut_into_units([6, 4, 1, 25, 9, 9, 9, 9, 9], batch_tokens=10, searched=3)
    assert [(unit.batches, unit.histograms) for unit in units] == [
        ([[6, 4], [1]], True),
        ([[25], [9]], False),
        ([[9], [9], [9]], False),
        ([[9]], False),
    ]


@pytest.mark.parametrize(("batch_tokens", "units"), [(16384, 2), (64, 16)])
def test_moments_end_after_enough_tokens_or_too_many_units(batch_tokens, units):
    planned = with_moments(cut_into_units([batch_tokens] * 512, batch_tokens, searched=0))
    assert [unit.index for unit in planned if unit.moments] == list(range(units))
