"""A unit whose statistics cannot be trusted fails, and the error names the site."""

import pytest
import torch

from quantcal_api.outcome import Cause
from quantcal_worker.calibration.checks import check_unit, without_idle_modules
from quantcal_worker.common.errors import StageError
from quantcal_worker.plan.types import Unit
from quantcal_worker.statistics.observation import Kind, Site
from tests.support.channels import observation_of, unseen

LINEAR = "model.layers.0.mlp.down_proj"
GATE_UP = "model.layers.0.mlp.experts.gate_up_proj"


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e30])
def test_a_value_or_a_square_that_is_not_finite_fails_the_unit_by_name(value):
    values = torch.ones(8, 16)
    values[3, 5] = value
    unit = Unit(index=0, batches=[[8]], histograms=False, moments=True)
    with pytest.raises(StageError, match=LINEAR) as raised:
        check_unit({LINEAR: observation_of(LINEAR, values)}, unit)
    assert raised.value.cause is Cause.NOT_FINITE


def test_a_padded_token_among_the_experts_first_input_fails_the_unit_by_name():
    seen = observation_of(GATE_UP, torch.ones(3, 16), torch.tensor([[0, 1], [1, 2], [-1, -1]]))
    with pytest.raises(StageError, match=f"{GATE_UP} summed its channels over 3 tokens"):
        check_unit({GATE_UP: seen}, Unit(index=0, batches=[[2]], histograms=False, moments=True))


def test_only_a_linear_module_that_is_neither_called_nor_needed_is_left_out():
    kinds = {"idle": Kind.LINEAR, "needed": Kind.LINEAR, GATE_UP: Kind.EXPERTS, "keys": Kind.KV}
    statistics = {name: unseen(Site(name, kind)) for name, kind in kinds.items()}
    statistics[LINEAR] = observation_of(LINEAR, torch.ones(3, 16))
    assert list(without_idle_modules(statistics, ["needed"])) == ["needed", GATE_UP, "keys", LINEAR]
