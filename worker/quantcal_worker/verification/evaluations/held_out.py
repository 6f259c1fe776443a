"""Compares what the two models predict on the held-out rows, by KL divergence and perplexity."""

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
from quantcal_worker.verification.evaluations.base import Evaluation

if TYPE_CHECKING:
    from quantcal_worker.engine.eval_engine import EvalEngine

_MAX_DRAFT_INCREASE: Final = 0.5
"""A draft's errors cost speed and never accuracy, so only a broken draft fails a job."""
_MIN_AGREEMENT: Final = 0.1
"""Where the source finds many tokens about as likely, KL and perplexity stay low even for an
unrelated model. The worst recipe that has been measured still agrees on over half of the tokens."""


class Accuracies(ApiModel):
    by_predictor: dict[Predictor, Accuracy | None]
    """The figures of the model, and of its draft if that was run. None means that it gave NaN."""


class HeldOutAccuracy(Evaluation[Accuracies]):
    RESULT = Accuracies
    key = "accuracy"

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
        tokens = sum(map(len, self.rows))
        with progress.track("Measuring the checkpoint, tokens", tokens) as advance:
            for number, (row, stored) in enumerate(zip(self.rows, self._sources(), strict=True)):
                checkpoint = predictions.decode(engine.predict(row, stored))
                shared = row.tagged[: self.run.planned.shared_starts[number]].tolist()
                for name, source in predictions.decode(stored).items():
                    first = len(predictions.scored_positions(shared, name))
                    compared[name].append(predictions.compare(source, checkpoint[name])[first:])
                advance(len(row))
        return Accuracies(
            by_predictor={name: predictions.accuracy(rows) for name, rows in compared.items()}
        )

    def judge(self, result: Accuracies) -> list[Failure]:
        return check_limits(result, self.run.job.spec.limits)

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
    if model and model.top1_agreement < _MIN_AGREEMENT and not failures:
        message = (
            "the checkpoint diverges from its source: they agree on the likeliest token at only "
            f"{model.top1_agreement:.1%} of the positions, and {_MIN_AGREEMENT:.0%} are required"
        )
        failures.append(Failure(cause=Cause.KL_TOO_HIGH, message=message))
    return failures


def _perplexity_failure(name: str, accuracy: Accuracy, limit: str) -> Failure:
    return Failure(
        cause=Cause.PERPLEXITY_TOO_HIGH,
        message=f"{name} went from {accuracy.base_perplexity:.4g} to {accuracy.perplexity:.4g}, "
        f"an increase of {accuracy.perplexity_increase:.4g}, above {limit}",
    )


def _source_file(row: int) -> str:
    return f"{row:06}.safetensors"
