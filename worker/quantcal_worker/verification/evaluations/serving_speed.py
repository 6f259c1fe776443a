"""Times both models on the same requests, if `verification.serving` is set. It fails no job."""

from typing import TYPE_CHECKING

from quantcal_api.spec import Serving
from quantcal_worker.common.digests import digest
from quantcal_worker.engine import arguments
from quantcal_worker.engine.arguments import Arguments, EngineConfig
from quantcal_worker.metrics import speed
from quantcal_worker.metrics.speed import ServingFigures, Speed
from quantcal_worker.verification.eval_run import EngineMode, EvalRun
from quantcal_worker.verification.evaluations.base import Evaluation

if TYPE_CHECKING:
    from quantcal_worker.engine.eval_engine import EvalEngine


def _serving(run: EvalRun) -> Serving:
    assert run.job.spec.verification.serving
    return run.job.spec.verification.serving


def _like_a_server(config: EngineConfig, run: EvalRun) -> Arguments:
    return arguments.to_time(config, _serving(run))


class ServingSpeed(Evaluation[ServingFigures]):
    RESULT = ServingFigures
    MODE = EngineMode("Timing", _like_a_server, has_probes=False)

    @property
    def key(self) -> str:
        return f"speed-{digest(_serving(self.run))[:16]}"

    @property
    def is_requested(self) -> bool:
        return self.run.job.spec.verification.serving is not None

    def skip_note(self, *, has_failed: bool) -> str | None:
        if self.run.emulated or has_failed:
            return f"the checkpoint was not timed: {self.run.emulated or 'it has failed'}"
        return None

    def missing_source_files(self) -> dict[str, int]:
        # The source is timed anew for each checkpoint, whose GPUs may be others.
        key, serving = f"source-{self.key}", _serving(self.run)
        if self.cache.read(key, Speed):
            return {}
        return {self.cache.file_of(key): serving.requests * serving.input_length}

    def measure_source(self, engine: "EvalEngine", file: str) -> bytes:
        return self._time(engine).model_dump_json().encode()

    def measure_checkpoint(self, engine: "EvalEngine") -> ServingFigures:
        source = self.cache.read(f"source-{self.key}", Speed)
        speeds = {"source": source, "checkpoint": self._time(engine)}
        return ServingFigures.model_validate(dict(_serving(self.run)) | speeds)

    def _time(self, engine: "EvalEngine") -> Speed:
        serving = _serving(self.run)
        texts = [row.text_ids.tolist() for row in self.rows]
        batches = list(speed.prompts(serving, texts))
        engine.time(batches[0], serving.output_length)  # Some kernels are compiled at first use.
        timed = [engine.time(batch, serving.output_length) for batch in batches]
        return speed.summarize(timed, serving.input_length)
