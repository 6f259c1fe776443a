"""Compares what the two models predict on the held-out rows, by KL divergence and perplexity."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final

import torch

from quantcal_api.base import ApiModel
from quantcal_api.outcome import Accuracy, Cause, Failure
from quantcal_api.schemes import Limits
from quantcal_worker.common import progress
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.lookahead import map_ahead
from quantcal_worker.metrics import predictions
from quantcal_worker.metrics.predictions import Predictor
from quantcal_worker.storage.backend import REQUESTS_AT_ONCE
from quantcal_worker.verification.evaluations.base import Evaluation, ratio

if TYPE_CHECKING:
    from quantcal_worker.engine.eval_engine import EvalEngine

_MAX_DRAFT_INCREASE: Final = 0.5
"""A draft's errors cost speed and never accuracy, so only a broken draft fails a job."""
_MIN_ACCEPTANCE_KEPT: Final = 0.5
_TELLING_ACCEPTANCE: Final = 0.1
"""A draft that the source accepts less often than this is of no use, and cannot collapse."""
_MIN_AGREEMENT: Final = 0.1
"""Where the source finds many tokens about as likely, KL and perplexity stay low even for an
unrelated model. The worst recipe that has been measured still agrees on over half of the tokens."""


class DraftAcceptance(ApiModel):
    """The share of each model's first draft tokens that it accepts, on the held-out rows."""

    source: float
    checkpoint: float


class Accuracies(ApiModel):
    by_predictor: dict[Predictor, Accuracy | None]
    """The figures of the model, and of its draft if that was run. None means that it gave NaN."""
    draft_acceptance: DraftAcceptance | None = None


class HeldOutAccuracy(Evaluation[Accuracies]):
    RESULT = Accuracies

    @property
    def key(self) -> str:
        return "accuracy-and-acceptance" if self.cache.baseline.draft else "accuracy"

    def missing_source_files(self) -> dict[str, int]:
        lengths = enumerate(self.cache.baseline.lengths)
        files = {_source_file(number): length for number, length in lengths}
        return {file: files[file] for file in sorted(self.cache.missing_tensor_files(files))}

    def measure_source(self, engine: "EvalEngine", file: str) -> bytes:
        number = int(file.partition(".")[0])
        content = engine.predict(self.rows[number])
        if not predictions.decode(content)["model"].of_actual.isfinite().all():
            raise StageError(Cause.NOT_FINITE, f"the source gives NaN on held-out row {number + 1}")
        return content

    def measure_checkpoint(self, engine: "EvalEngine") -> Accuracies:
        compared = defaultdict[Predictor, list[torch.Tensor]](list)
        accepted, tokens = [], sum(map(len, self.rows))
        with progress.track("Measuring the checkpoint, tokens", tokens) as advance:
            for number, (row, stored) in enumerate(zip(self.rows, self._sources(), strict=True)):
                checkpoint = predictions.decode(engine.predict(row, stored))
                shared = row.tagged[: self.run.planned.shared_starts[number]].tolist()
                exact = predictions.decode(stored)
                for name, source in exact.items():
                    first = len(predictions.scored_positions(shared, name))
                    compared[name].append(predictions.compare(source, checkpoint[name])[first:])
                if "draft" in exact:
                    both = torch.stack([predictions.accepted(each) for each in (exact, checkpoint)])
                    accepted.append(both[:, len(predictions.scored_positions(shared, "draft")) :])
                advance(len(row))
        return Accuracies(
            by_predictor={name: predictions.accuracy(rows) for name, rows in compared.items()},
            draft_acceptance=_acceptance(accepted) if accepted else None,
        )

    def judge(self, result: Accuracies) -> list[Failure]:
        return check_limits(result, self.run.job.spec.limits)

    def overshoot(self, result: Accuracies) -> float:
        if (model := result.by_predictor["model"]) is None:
            return 0
        limits, nats = self.run.job.spec.limits, math.log1p
        return max(
            ratio(model.kl, limits.max_kl),
            ratio(nats(model.perplexity_increase), nats(limits.max_perplexity_increase)),
        )

    def _sources(self) -> Iterator[bytes]:
        """Yields the source's predictions of each row, and reads the next while the engine runs."""
        read, files = self.cache.folder.read, map(_source_file, range(len(self.rows)))
        return map_ahead(read, files, threads=REQUESTS_AT_ONCE, most=REQUESTS_AT_ONCE)


def check_limits(result: Accuracies, limits: Limits) -> list[Failure]:
    failures = [
        Failure(cause=Cause.NOT_SERVABLE, message=f"the checkpoint's {name} gives NaN")
        for name, accuracy in result.by_predictor.items()
        if accuracy is None
    ]
    model, draft = result.by_predictor["model"], result.by_predictor.get("draft")
    if model and model.kl > limits.max_kl:
        limit = f"verification.maxKl of {limits.max_kl:g}"
        message = f"the KL divergence is {model.kl:.4g}, above {limit}"
        failures.append(Failure(cause=Cause.KL_TOO_HIGH, message=message))
    most = limits.max_perplexity_increase
    if model and model.perplexity_increase > most:
        limit = f"verification.maxPerplexityIncrease of {most:g}"
        failures.append(_perplexity_failure("perplexity", model, limit))
    if draft and draft.perplexity_increase > (most := max(most, _MAX_DRAFT_INCREASE)):
        limit = f"its limit of {most:g}"
        failures.append(_perplexity_failure("the MTP layer's perplexity", draft, limit))
    if (shares := result.draft_acceptance) and _has_collapsed(shares):
        message = (
            f"the checkpoint accepts {shares.checkpoint:.1%} of its MTP layer's tokens, and the "
            f"source {shares.source:.1%}: add that layer to quantization.ignore"
        )
        failures.append(Failure(cause=Cause.DRAFT_COLLAPSED, message=message))
    if model and model.top1_agreement < _MIN_AGREEMENT and not failures:
        message = (
            "the checkpoint diverges from its source: they agree on the likeliest token at only "
            f"{model.top1_agreement:.1%} of the positions, and {_MIN_AGREEMENT:.0%} are required"
        )
        failures.append(Failure(cause=Cause.KL_TOO_HIGH, message=message))
    return failures


def _acceptance(rows: list[torch.Tensor]) -> DraftAcceptance:
    source, checkpoint = torch.cat(rows, dim=1).double().mean(1).nan_to_num().tolist()
    return DraftAcceptance(source=source, checkpoint=checkpoint)


def _has_collapsed(shares: DraftAcceptance) -> bool:
    is_telling = shares.source >= _TELLING_ACCEPTANCE
    return is_telling and shares.checkpoint < _MIN_ACCEPTANCE_KEPT * shares.source


def _perplexity_failure(name: str, accuracy: Accuracy, limit: str) -> Failure:
    return Failure(
        cause=Cause.PERPLEXITY_TOO_HIGH,
        message=f"{name} went from {accuracy.base_perplexity:.4g} to {accuracy.perplexity:.4g}, "
        f"an increase of {accuracy.perplexity_increase:.4g}, above {limit}",
    )


def _source_file(row: int) -> str:
    return f"{row:06}.safetensors"
