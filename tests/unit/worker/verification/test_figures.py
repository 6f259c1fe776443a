import math

import pytest
import torch

from quantcal_worker.verification import scales, speed
from quantcal_worker.verification.predictions import Predictions, accuracy, compare


def measured(exact, served, actual):
    source = Predictions.of(exact, actual, None)
    return accuracy([compare(source, Predictions.of(served, actual, source.tokens))])


def test_the_figures_of_two_positions_worked_by_hand():
    exact = torch.tensor([[0.5, 0.25, 0.25], [0.8, 0.1, 0.1]]).log()
    served = torch.tensor([[0.25, 0.5, 0.25], [0.8, 0.1, 0.1]]).log()
    found = measured(exact, served + 7, torch.tensor([0, 1]))
    assert found.kl == pytest.approx(math.log(2) / 8)
    assert found.base_perplexity == pytest.approx(math.sqrt(2 * 10))
    assert found.perplexity == pytest.approx(math.sqrt(4 * 10))
    assert found.top1_agreement == 0.5


@pytest.mark.parametrize(("spread", "noise"), [(0.5, 0.05), (3, 0.3), (3, 1.5)])
def test_the_kl_is_the_whole_vocabulary_s_however_flat_the_distribution(spread, noise):
    generator = torch.Generator().manual_seed(0)
    exact = spread * torch.randn(100, 5000, generator=generator)
    served = exact + noise * torch.randn(exact.shape, generator=generator)
    whole = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=each) for each in (exact, served))
    )
    found = measured(exact, served, torch.zeros(100, dtype=torch.int64))
    assert found.kl == pytest.approx(float(whole.mean()), rel=0.03)


def test_a_model_that_gives_nan_has_no_figures():
    exact = torch.zeros(2, 300)
    assert measured(exact, exact * math.nan, torch.tensor([0, 1])) is None


def test_times_are_summed_up_over_all_waves():
    requests = [speed.Request(n / 1000, 0.018, 10) for n in range(1, 102)]
    found = speed.summarize([speed.Wave(1.5, requests[:50]), speed.Wave(0.5, requests[50:])], 90)
    assert (found.output_tokens_per_second, found.total_tokens_per_second) == (505, 5050)
    assert list(dict(found.time_to_first_token).values()) == pytest.approx([51, 51, 96, 100])
    assert found.time_per_output_token.p99 == pytest.approx(2)


@pytest.mark.parametrize(
    ("ranks", "problem"),
    [
        ([[0.1, 0.2]], None),
        ([[0.1], [0.2]], None),
        ([[0.1], [0.1], [0.2], [0.2]], None),
        ([[0.1], [0.1]], "it holds 0.1 in place of 0.2"),
        ([[0.2]], "it holds 0.2 in place of 0.1, 0.2"),
        ([[]], "it holds no scale in place of 0.1, 0.2"),
    ],
)
def test_each_rank_must_hold_its_own_heads_scales(ranks, problem):
    failure = scales.not_loaded({"k": [0.1, 0.2]}, [{"k": held} for held in ranks])
    assert (failure and failure.message.partition(": ")[2]) == problem
