import pytest

from quantcal_worker.report import axes, charts, formatting
from quantcal_worker.report.calibration import Layer


def test_a_log_axis_spans_whole_decades_and_puts_zero_at_its_foot():
    axis = axes.decades([0, 0.3, 700])

    assert axis.ticks == [(0, "0.1"), (25, "1"), (50, "10"), (75, "100"), (100, "1k")]
    assert (axis.at(0), axis.down(100)) == (0, 25)


def test_a_linear_axis_ends_on_round_values():
    assert axes.linear(2.5, 2.7, "%").ticks[::2] == [(0, "2.5%"), (50, "2.6%"), (100, "2.7%")]


def test_layers_are_labelled_at_round_numbers_and_make_room_for_the_draft():
    axis = axes.slots([*map(str, range(1, 82)), "MTP"])

    assert axis.labels == [(19, "20"), (39, "40"), (59, "60"), (81, "MTP")]


def test_the_heat_map_shades_by_the_layers_mean_and_marks_the_starved():
    layer = Layer(name="l.3", number=3, draft=False, peaks={}, expert_tokens=[60, 0, 200, 540])
    drawn = charts.heat_map([layer], fewer_than=100)

    assert drawn.rows[0].cells == [(60, 2), (0, 0), (200, 4), (540, 5)]
    assert [(mark.x, mark.y, mark.kind) for mark in drawn.starved] == [
        (37.5, 50, "unrouted"),
        (12.5, 50, "scarce"),
    ]


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (formatting.number, 0.012345, "0.0123"),
        (formatting.number, 12345.6, "12,346"),
        (formatting.number, 3e30, "3.00e+30"),
        (formatting.change, -0.25, "\N{MINUS SIGN}25.0%"),
        (formatting.change, 0, "0%"),
        (formatting.seconds, 4.24, "4.2"),
    ],
)
def test_numbers_are_written_briefly(write, value, text):
    assert write(value) == text
