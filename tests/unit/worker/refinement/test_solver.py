import pytest
import torch

from quantcal_api.schemes import PRESETS
from quantcal_worker.refinement.scale_choice import ScaleRule
from quantcal_worker.refinement.solver import solve
from quantcal_worker.refinement.sums import Sums

ROWS, COLUMNS = 24, 320


def correlated(tokens, seed=0):
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.eye(COLUMNS) + torch.randn(COLUMNS, COLUMNS, generator=generator) / 20
    sizes = torch.randn(COLUMNS, generator=generator).exp()
    return torch.randn(tokens, COLUMNS, generator=generator) @ mixing * sizes


def weights(seed=0):
    return torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(100 + seed))


def problem(weight, exact, given=None, drift=None):
    given, sums = exact if given is None else given, Sums(weight, by_output=drift is not None)
    misses = exact - given if drift is None else (exact - given) @ weight.T + drift
    sums.add(given, misses, torch.ones(len(exact)))
    return sums.problem


def solved(name, *problems, observer="minmax"):
    scheme = PRESETS[name].scheme
    if scheme.weights.strategy == "group" and not scheme.weights.group_size:
        scheme = scheme.replace(weights=scheme.weights.replace(group_size=64))
    modules = solve(ScaleRule(scheme, observer, torch.float32, [16, 8]), problems)
    return [torch.cat([each.expanded(scheme.weights) for each in members]) for members in modules]


def textbook_gptq(weight, hessian):
    """The paper's algorithm in float64, with one inverse for each column, on INT8 rows."""
    weight, left = weight.double().clone(), hessian.diag().argsort(descending=True).tolist()
    scales = weight.abs().amax(1) / 127
    while left:
        inverse, column = hessian[left][:, left].inverse()[0], weight[:, left[0]].clone()
        error = column - (column / scales).round().clamp(-128, 127) * scales
        weight[:, left] -= error[:, None] * inverse / inverse[0]
        del left[0]
    return weight.float()


def test_each_module_of_a_batch_is_rounded_as_by_the_textbook():
    inputs = [correlated(20_000, seed) for seed in range(2)]
    found = solved("int8-dynamic", *(problem(weights(n), x) for n, x in enumerate(inputs)))
    for n, x in enumerate(inputs):
        hessian = x.double().T @ x.double()
        hessian += torch.eye(COLUMNS) * (0.15 + 32 / len(x)) * hessian.diag().sort().values[160]
        hessian.diagonal().mul_(1.0001)
        same = torch.isclose(found[n], textbook_gptq(weights(n), hessian), atol=1e-4)
        # One tie that falls the other way changes the rest of its row.
        assert same.all(1).sum() >= ROWS - 2


def test_half_of_a_linear_error_in_the_inputs_and_of_the_drift_is_taken_back():
    given, weight, missing = correlated(50_000) / correlated(50_000).std(0), weights(), weights(1)
    [found] = solved("int8-dynamic", problem(weight, 1.2 * given, given, given @ missing.T / 5))
    expected = 1.1 * weight + missing / 10
    assert (given @ (found - expected).T).norm() < 0.02 * (given @ expected.T).norm()


def test_the_inputs_misses_give_the_same_sums_as_the_outputs(monkeypatch):
    monkeypatch.setattr("quantcal_worker.refinement.sums._BAND", 128)
    exact, given = correlated(500), correlated(500, seed=1)
    for found in (problem(weights(), exact, given, drift) for drift in (None, 0)):
        hessian, pull = given.T @ given, given.T @ (exact - given) @ weights().T
        assert (found.hessian - hessian).norm() < 1e-5 * hessian.norm()
        assert (found.pull - pull).norm() < 1e-5 * pull.norm()


@pytest.mark.parametrize("scheme", ["w4a16", "nvfp4a16", "mxfp8"])
def test_a_module_is_rounded_alike_beside_one_of_another_size(scheme):
    x = correlated(5000)
    [alone] = solved(scheme, problem(weights(), x), observer="mse")
    _, beside = solved(scheme, problem(weights(1) * 1e5, x), problem(weights(), x), observer="mse")
    assert torch.isclose(alone, beside).all(1).sum() >= ROWS - 2
    assert (x @ (alone - weights()).T).norm() < 0.1 * (x @ weights().T).norm()


HARD_INPUTS = {
    "no tokens": torch.empty(0, COLUMNS),
    "one token": correlated(1),
    "few tokens": correlated(9),
    "zeros": torch.zeros(5000, COLUMNS),
    "one live channel": correlated(5000) * (torch.arange(COLUMNS) == 7),
    "the same token": correlated(1).expand(5000, -1) * 1e4,
    "not finite": correlated(5000).index_fill(0, torch.tensor([3]), torch.inf),
}


@pytest.mark.parametrize("scheme", ["w4a16", "nvfp4a16", "mxfp4"])
@pytest.mark.parametrize("inputs", HARD_INPUTS)
def test_a_poor_hessian_gives_sound_weights_and_spares_its_neighbour(scheme, inputs):
    x, weight, usual = HARD_INPUTS[inputs], weights(), problem(weights(1), *[correlated(5000)] * 2)
    found, beside = solved(scheme, problem(weight, x, 0.9 * x), usual, observer="mse")
    # Rounding normal values to the nearest of 4 bits misses by about 0.11.
    assert (found - weight).norm() < 0.3 * weight.norm()
    [alone] = solved(scheme, problem(weights(1), *[correlated(5000)] * 2), observer="mse")
    assert (beside - alone).norm() < 0.03 * alone.norm()
