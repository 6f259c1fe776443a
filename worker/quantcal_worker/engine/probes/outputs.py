"""Reads what the model and its draft predict for each text token of one row.

vLLM's prompt log-probabilities leave out the draft, and on a CPU take far longer than the model.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank

from quantcal_worker.common.packing import spans
from quantcal_worker.engine.patches import Patches
from quantcal_worker.metrics import predictions
from quantcal_worker.metrics.predictions import LOOKAHEAD, Predictions, Predictor

_POSITIONS_AT_ONCE = 256
"""This bounds the memory, since each position has a logit for every token of the vocabulary."""


class OutputProbe:
    def __init__(self, models: Mapping[Predictor, Any]) -> None:
        self._models, self._patches = models, Patches()
        self._states: dict[Predictor, list[torch.Tensor]] = {name: [] for name in models}
        """The hidden states of each forward pass, since a long row is run in chunks."""
        for name, model in models.items():
            self._patches.around(model, "forward", partial(self._keep_hidden_states, name))

    @torch.inference_mode()
    def predictions(self, ids: list[int], source: bytes | None) -> bytes | None:
        """Returns None on all ranks but the first, though every rank has a part in the logits.

        An image's tokens are negative in `ids`.
        """
        self._patches.undo()
        stored = predictions.decode(source) if source else {}
        found = {name: self._predict(name, ids, stored.get(name)) for name in self._models}
        self._states.clear()
        if get_tensor_model_parallel_rank():
            return None
        return predictions.encode({name: Predictions.join(each) for name, each in found.items()})

    def _keep_hidden_states(
        self, name: Predictor, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        result = forward(*args, **kwargs)
        self._states[name].append((result[0] if isinstance(result, tuple) else result).clone())
        return result

    def _predict(
        self, name: Predictor, ids: list[int], source: Predictions | None
    ) -> list[Predictions]:
        positions, pieces = predictions.scored_positions(ids, name), []
        actual = torch.tensor(ids[LOOKAHEAD[name] :])[positions]
        states = torch.cat(self._states[name])
        if len(states) != len(ids):
            raise NotImplementedError(f"the {name} ran {len(states)} tokens of a row of {len(ids)}")
        states = states[positions]
        for rows in spans(len(actual), _POSITIONS_AT_ONCE):
            logits = self._models[name].compute_logits(states[rows.start : rows.stop])
            if get_tensor_model_parallel_rank() == 0:
                tokens = source.tokens[rows] if source else None
                pieces.append(Predictions.of(logits, actual[rows], tokens))
        return pieces
