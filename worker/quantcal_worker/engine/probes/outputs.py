"""What the model and its draft predict at each position of one row.

vLLM's prompt log-probabilities leave out the draft, and on a CPU take far longer than the model.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank

from quantcal_worker.engine.patches import Patches
from quantcal_worker.packing import spans
from quantcal_worker.verification import predictions
from quantcal_worker.verification.predictions import LOOKAHEAD, Predictions, Role

_POSITIONS_AT_ONCE = 256
"""Each has a logit for every token of the vocabulary."""


class Outputs:
    def __init__(self, models: Mapping[Role, Any]) -> None:
        self._models, self._patches = models, Patches()
        self._states: dict[Role, torch.Tensor] = {}
        for role, model in models.items():
            self._patches.around(model, "forward", partial(self._keep, role))

    @torch.inference_mode()
    def predictions(self, ids: list[int], source: bytes | None) -> bytes | None:
        """From the first rank, though all have a part in the logits."""
        self._patches.undo()
        theirs = predictions.decode(source) if source else {}
        found = {role: self._predict(role, ids, theirs.get(role)) for role in self._models}
        self._states.clear()
        if get_tensor_model_parallel_rank():
            return None
        return predictions.encode({role: Predictions.join(each) for role, each in found.items()})

    def _keep(self, role: Role, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        self._states.setdefault(role, (result[0] if isinstance(result, tuple) else result).clone())
        return result

    def _predict(self, role: Role, ids: list[int], source: Predictions | None) -> list[Predictions]:
        actual, pieces = torch.tensor(ids[LOOKAHEAD[role] :]), []
        for rows in spans(len(actual), _POSITIONS_AT_ONCE):
            logits = self._models[role].compute_logits(self._states[role][rows.start : rows.stop])
            if get_tensor_model_parallel_rank() == 0:
                tokens = source.tokens[rows] if source else None
                pieces.append(Predictions.of(logits, actual[rows], tokens))
        return pieces
