"""How much each token counts, where one is an attention sink and one is padding."""

import pytest
import torch

from quantcal_worker.refinement.hidden_states import Batch
from quantcal_worker.refinement.importance import drift_of, importance_of

STATES = torch.tensor([800.0, 2, 4, 8, 4, 9000])[:, None].expand(-1, 16)
BATCH = Batch(STATES, is_real=torch.arange(6) < 5, calls=())


def test_a_sink_counts_for_more_than_the_median_token_however_large_it_is():
    assert importance_of(BATCH, STATES).tolist() == [2 / 4, 1 / 2, 1 / 4, 1 / 8, 1 / 4, 0]


def test_the_same_relative_drift_weighs_as_much_in_a_sink_as_in_any_token():
    importance = importance_of(BATCH, STATES)
    weighed = drift_of(STATES, 0.99 * STATES, importance)[:, 0] * importance
    assert weighed.tolist() == pytest.approx([0.01] * 5 + [0], rel=1e-4)
