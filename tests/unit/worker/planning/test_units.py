"""How samples are cut into units."""

from types import SimpleNamespace

import pytest

from quantcal_worker.planning.legacy_outputs import _units_of_format_1
from quantcal_worker.planning.units import cut_into_units, with_moments, with_stride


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


@pytest.mark.parametrize(("batches", "longest"), [(32, 4), (33, 1), (127, 1), (128, 2), (256, 4)])
def test_a_job_that_many_replicas_could_share_has_units_enough_for_them(batches, longest):
    units = cut_into_units([10] * batches, batch_tokens=10, searched=0)
    assert max(len(unit.batches) for unit in units) == longest


@pytest.mark.parametrize(("rows", "stride"), [(1, 1), (17, 1), (18, 3), (32, 3), (1024, 5)])
def test_products_are_taken_of_at_least_24_000_tokens(rows, stride):
    units = with_stride(with_moments(cut_into_units([4096] * rows, 16384, searched=0)))
    assert {unit.moment_stride for unit in units if unit.moments} == {stride}
    assert sum(unit.moment_rows() for unit in units) >= min(24_000, 4096 * rows)


@pytest.mark.parametrize("length", [768, 1000, 2048, 3000, 4000, 16384])
@pytest.mark.parametrize("unit_batches", [1, 4])
def test_the_first_token_of_a_row_has_no_more_than_its_share_of_the_products(length, unit_batches):
    units = with_stride(with_moments(cut_into_units([length] * 512, 16384, 0, unit_batches)))
    units = [unit for unit in units if unit.moments]
    positions = [
        token % length
        for unit in units
        for token in range(unit.moment_start, unit.tokens, unit.moment_stride)
    ]
    assert len(positions) == sum(unit.moment_rows() for unit in units) >= 24_000
    assert positions.count(0) / len(positions) == pytest.approx(1 / length, rel=0.3)


def test_format_1_took_products_of_the_units_within_131_072_tokens():
    engine = SimpleNamespace(max_batched_tokens=4096, observe_channels=True)
    plan = SimpleNamespace(units=cut_into_units([4096] * 80, 4096, searched=0), engine=engine)
    released = _units_of_format_1(plan)
    assert [unit.tokens for unit in released if unit.moments] == [16_384] * 8
