import pytest

from quantcal_worker.metrics import speed


def test_times_are_summed_up_over_all_waves():
    requests = [speed.Request(n / 1000, 0.018, 10) for n in range(1, 102)]
    found = speed.summarize(
        [speed.TimedBatch(1.5, requests[:50]), speed.TimedBatch(0.5, requests[50:])], 90
    )
    assert (found.output_tokens_per_second, found.total_tokens_per_second) == (505, 5050)
    assert list(dict(found.time_to_first_token).values()) == pytest.approx([51, 51, 96, 100])
    assert found.time_per_output_token.p99 == pytest.approx(2)
