"""Sums the products from which one fused module is solved."""

import torch

from quantcal_worker.refinement.solver import Problem


class Sums:
    def __init__(self, weight: torch.Tensor, *, corrects: bool) -> None:
        rows, columns = weight.shape
        self._weight, self._tokens = weight, 0
        self._hessian = weight.new_zeros(columns, columns, dtype=torch.float32)
        self._pull = self._hessian.new_zeros(columns, rows) if corrects else None

    def add(
        self,
        exact: torch.Tensor,
        given: torch.Tensor,
        importance: torch.Tensor,
        drift: torch.Tensor | None = None,
    ) -> None:
        """Takes the source's inputs, and those that the quantized model gives for the same tokens.

        `drift` is what the output should add beyond the source's, to mend the residual stream.
        """
        weighted = (given * importance[:, None]).to(given.dtype)
        self._tokens += int(importance.count_nonzero())
        self._hessian += product(weighted, weighted)
        if self._pull is not None:
            misses = (exact - given) @ self._weight.T
            if drift is not None:
                misses += drift
            self._pull += product(weighted, (misses * importance[:, None]).to(given.dtype))

    @property
    def problem(self) -> Problem:
        return Problem(self._weight, self._hessian, self._pull, self._tokens)


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiplies two [tokens, columns] tensors, and sums over the tokens in float32."""
    if left.is_cuda and len(left) and left.dtype != torch.float32:
        return torch.mm(left.T, right, out_dtype=torch.float32)
    return left.T.float() @ right.float()
