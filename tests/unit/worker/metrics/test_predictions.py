import math

import pytest
import torch

from quantcal_worker.metrics.predictions import Predictions, accuracy, compare


def measured(exact, served, actual):
    source = Predictions.of(exact, actual, None)
    return accuracy([compare(source, Predictions.of(served, actual, source.tokens))])


def test_two_positions_give_the_figures_worked_out_by_hand():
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
