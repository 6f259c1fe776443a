"""Implements the two steps that Mamba2 and the gated delta net share, for one sequence.

Both convolve their inputs over time, and then keep a decaying sum of keys times values. Tokens are
the first dimension of every input and output, and the arithmetic is in float32.
"""

import torch

from quantcal_worker.common.packing import spans

_CHUNK = 64
"""The tokens that one step of `scan` covers. Its work grows with the square of this."""


def convolve(window: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Convolves each channel causally. `window` begins with the `width - 1` earlier tokens."""
    taps = weight.float().flatten(1)
    output = (window.float().unfold(0, taps.shape[1], 1) * taps).sum(-1)
    return output if bias is None else output + bias


def scan(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    log_decays: torch.Tensor,
    state: torch.Tensor,
    rates: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each token's output and the last state, which is [heads, value size, key size].

    Each token decays the state, adds its value under its key, and reads the state with its query.
    With `rates` it follows the delta rule: it adds that share of the difference between its value
    and what the state already holds for its key. Neighbouring heads may share queries and keys.
    """
    sharing = values.shape[1] // keys.shape[1]
    queries, keys = (each.repeat_interleave(sharing, 1) for each in (queries, keys))
    state, outputs = state.float(), []
    for span in spans(len(values), _CHUNK):
        rows = slice(span.start, span.stop)
        query, key, added, log_decay = (
            each[rows].float().transpose(0, 1) for each in (queries, keys, values, log_decays)
        )
        total = log_decay.cumsum(-1)[..., None]
        # These are what remains, at each token, of the first state and of each earlier token.
        of_state, of_tokens = total.exp(), (total - total.mT).tril().exp().tril()
        if rates is not None:
            rate = rates[rows].float().T[..., None]
            # Each token's difference depends on the earlier ones', which is a triangular system.
            added = torch.linalg.solve_triangular(
                rate * of_tokens * (key @ key.mT),
                rate * (added - of_state * (key @ state.mT)),
                upper=False,
                unitriangular=True,
            )
        outputs.append(of_state * (query @ state.mT) + (of_tokens * (query @ key.mT)) @ added)
        state = of_state[:, -1:] * state + (of_tokens[:, -1:] * added.mT) @ key
    return torch.cat(outputs, 1).transpose(0, 1), state
