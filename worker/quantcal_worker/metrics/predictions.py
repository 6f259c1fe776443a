"""Measures how far a checkpoint's next-token distributions are from the source's.

Whole distributions would take tens of gigabytes. So the KL divergence is exact over the source's
likeliest tokens, with all others as one, and the divergence among those is estimated by a sample.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final, Literal, Self

import safetensors.torch
import torch

from quantcal_api.outcome import Accuracy

Predictor = Literal["model", "draft"]

LOOKAHEAD: Final[dict[Predictor, int]] = {"model": 1, "draft": 2}
"""How many tokens ahead of its position each predictor predicts."""

TOP_K: Final = 128
SAMPLED: Final = 128

_LARGEST_LOG_RATIO: Final = 10
"""This cap keeps one freak draw from a broken model from swamping the mean."""
_LOG_OF_ZERO: Final = -1e4
"""The value is finite, because an infinity would make NaN of a product."""


def scored_positions(tagged: Sequence[int], predictor: Predictor) -> list[int]:
    """Returns the positions that predict a text token. An image's tokens are negative here."""
    return [at for at, target in enumerate(tagged[LOOKAHEAD[predictor] :]) if target >= 0]


@dataclass(frozen=True)
class Predictions:
    """Each tensor has a row for each of the `scored_positions`."""

    tokens: torch.Tensor
    """The source's likeliest tokens, and then SAMPLED others, drawn by their probability."""
    log_probabilities: torch.Tensor
    """One for each of `tokens`, and then one for everything outside the likeliest tokens."""
    of_actual: torch.Tensor
    """The log-probability of the token that really follows."""
    likeliest: torch.Tensor

    @classmethod
    def of(cls, logits: torch.Tensor, actual: torch.Tensor, tokens: torch.Tensor | None) -> Self:
        """`tokens` are those that the source chose. With None, these logits choose them."""
        everything = logits.float().log_softmax(-1).clamp_(min=_LOG_OF_ZERO)
        tokens = _choose(everything) if tokens is None else tokens
        tokens, actual = tokens.to(logits.device, torch.int64), actual.to(logits.device)
        others = everything.scatter(1, tokens[:, :-SAMPLED], -math.inf).logsumexp(-1, keepdim=True)
        return cls(
            tokens.int().cpu(),
            torch.cat([everything.gather(1, tokens), others], dim=1).cpu(),
            everything.gather(1, actual[:, None])[:, 0].cpu(),
            everything.argmax(-1).int().cpu(),
        )

    @classmethod
    def join(cls, pieces: Sequence[Self]) -> Self:
        return cls(*map(torch.cat, zip(*(vars(piece).values() for piece in pieces), strict=True)))


def _choose(log_probabilities: torch.Tensor) -> torch.Tensor:
    positions, vocabulary = log_probabilities.shape
    top = log_probabilities.topk(min(TOP_K, vocabulary - 1)).indices
    reach = log_probabilities.scatter(1, top, -math.inf).softmax(-1).cumsum(-1)
    # Evenly spaced draws from a random start are as fair as separate ones, and vary less.
    start = torch.rand(positions, 1, generator=torch.Generator().manual_seed(0))
    marks = (torch.arange(1, SAMPLED + 1) - start).to(reach.device) / SAMPLED * reach[:, -1:]
    return torch.cat([top, torch.searchsorted(reach, marks).clamp(max=vocabulary - 1)], dim=1)


def encode(predictors: Mapping[Predictor, Predictions]) -> bytes:
    tensors = {
        f"{name}.{field}": tensor
        for name, each in predictors.items()
        for field, tensor in vars(each).items()
    }
    return safetensors.torch.save(tensors)


def decode(content: bytes) -> dict[Predictor, Predictions]:
    tensors = safetensors.torch.load(content)
    return {
        name: Predictions(*(tensors[f"{name}.{field}"] for field in Predictions.__annotations__))
        for name in LOOKAHEAD
        if f"{name}.tokens" in tensors
    }


def compare(source: Predictions, checkpoint: Predictions) -> torch.Tensor:
    """Returns four columns: the KL, each model's negative log-likelihood, and top-1 agreement."""
    exact, served = source.log_probabilities.double(), checkpoint.log_probabilities.double()
    gap, top, sampled = served - exact, slice(-SAMPLED - 1), slice(-SAMPLED - 1, -1)
    # For r = q / p among the others, r - 1 - log r has their KL as its mean, and is never negative.
    log_ratios = (gap[:, sampled] - gap[:, -1:]).clamp(max=_LARGEST_LOG_RATIO)
    among_others = (log_ratios.expm1() - log_ratios).mean(-1)
    kl = exact[:, -1].exp() * (among_others - gap[:, -1]) - (exact.exp() * gap)[:, top].sum(-1)
    agree = source.likeliest == checkpoint.likeliest
    return torch.stack([kl, -checkpoint.of_actual, -source.of_actual, agree], dim=1)


def accepted(found: Mapping[Predictor, Predictions]) -> torch.Tensor:
    """Tells for each of the draft's tokens whether greedy decoding would accept it.

    It is accepted if the model, one position later, finds the same token likeliest.
    """
    model, draft = found["model"].likeliest, found["draft"].likeliest
    return draft == model[len(model) - len(draft) :]


def accuracy(compared: Sequence[torch.Tensor]) -> Accuracy | None:
    """Averages the rows of `compare` over all positions. Returns None if a model gave NaN."""
    kl, nll, base_nll, agreement = means = torch.cat(list(compared)).mean(0)
    if not means.isfinite().all():
        return None
    # The most that a float32, and so any reader of the figure, can hold is e^88.
    perplexity, base = (math.exp(min(float(each), 88)) for each in (nll, base_nll))
    return Accuracy(
        kl=max(float(kl), 0),
        perplexity=perplexity,
        base_perplexity=base,
        top1_agreement=float(agreement),
    )
