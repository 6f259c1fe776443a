"""Sums the products from which one fused module is solved."""

from typing import Final

import torch

from quantcal_worker.common.packing import spans
from quantcal_worker.refinement.solver import Problem, fast_matmuls

_BAND: Final = 2048
"""The Hessian is symmetric, so each band of so many rows is summed only up to the diagonal."""


class Sums:
    def __init__(self, weight: torch.Tensor, by_output: bool) -> None:
        """`by_output` says whether the misses will be the output's, or the input's."""
        rows, columns = weight.shape
        self._weight, self._by_output = weight, by_output
        self._hessian = weight.new_zeros(columns, columns, dtype=torch.float32)
        self._pull = self._hessian.new_zeros(columns, rows if by_output else columns)
        self._tokens = self._hessian.new_zeros((), dtype=torch.int64)

    def add(self, given: torch.Tensor, misses: torch.Tensor, importance: torch.Tensor) -> None:
        """Takes the inputs that the quantized model gives, and what they miss of the source's."""
        weighted = weigh(given, importance)
        self._tokens += importance.count_nonzero()
        for band in spans(len(self._hessian), _BAND):
            rows, columns = slice(band.start, band.stop), slice(band.stop)
            self._hessian[rows, columns] += product(weighted[:, rows], weighted[:, columns])
        self._pull += product(weighted, weigh(misses, importance))

    @property
    def problem(self) -> Problem:
        hessian = self._hessian.tril_().add_(self._hessian.tril(-1).T)
        with fast_matmuls(hessian.device):
            pull = self._pull if self._by_output else self._pull @ self._weight.T.float()
        return Problem(self._weight, hessian, pull, int(self._tokens))


def weigh(rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return torch.mul(rows, factors[:, None], out=torch.empty_like(rows))


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiplies two [tokens, columns] tensors, and sums over the tokens in float32."""
    if left.is_cuda and len(left) and left.dtype != torch.float32:
        return torch.mm(left.T, right, out_dtype=torch.float32)
    return left.T.float() @ right.float()
