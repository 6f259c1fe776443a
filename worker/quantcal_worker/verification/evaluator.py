"""Runs the evaluations of one engine, in this process or in a Ray actor, and stores the results."""

from contextlib import AbstractContextManager, ExitStack, closing
from typing import TYPE_CHECKING, Any

from quantcal_api.base import ApiModel
from quantcal_api.outcome import Cause
from quantcal_api.stages import Stage
from quantcal_worker.common import progress
from quantcal_worker.common.digests import digest
from quantcal_worker.common.errors import and_more
from quantcal_worker.engine import environment, gpu_capability
from quantcal_worker.engine.failures import NoKernelError
from quantcal_worker.engine.input_rounding import InputRounding, choose_rounding
from quantcal_worker.model.arriving import ArrivingModel
from quantcal_worker.quantization.fake_quant import fake_quant_rules, input_rules
from quantcal_worker.verification.eval_run import EvalRun
from quantcal_worker.verification.evaluations import evaluations_of
from quantcal_worker.verification.source_units import SourceUnit, missing_units

if TYPE_CHECKING:
    from quantcal_worker.engine.eval_engine import EvalEngine


class Measurement(ApiModel):
    """The results of one start of vLLM on the checkpoint, which are stored as one file."""

    emulated: str | None
    input_rounding: str | None = None
    notes: list[str]
    results: dict[str, Any]
    """Each evaluation's result, by its key."""


def measurement_key(run: EvalRun) -> str:
    return digest([evaluation.key for evaluation in evaluations_of(run)])[:16]


class Evaluator:
    def __init__(self, run: EvalRun) -> None:
        self.run = run
        self._rounding = InputRounding()

    def start_in(self, group: Any) -> None:
        """Does all the work of a Ray actor in one call, since loading the model is most of it."""
        from quantcal_worker.distributed.nodes import arriving_on_each_node

        fetching = arriving_on_each_node(group, self.run.fetch)
        self._measure(fetching, spans_bundles=group.bundle_count > 1)

    def measure(self) -> None:
        self._measure(self.run.fetch(), spans_bundles=False)

    def _measure(
        self, fetching: AbstractContextManager[ArrivingModel], *, spans_bundles: bool
    ) -> None:
        run = self.run
        with ExitStack() as stack:
            with fetching as model:
                engine = stack.enter_context(closing(self._start_engine(model, spans_bundles)))
            gpus = run.tensor_parallel if run.planned.baseline.device == "cuda" else 0
            with run.job.work.usage.busy(Stage.VERIFY, gpus, run.job.plan.recipe):
                if run.subject == "checkpoint":
                    run.cache.write(measurement_key(run), self._measure_checkpoint(engine))
                else:
                    _measure_source(engine, missing_units(run))

    def _start_engine(self, model: ArrivingModel, spans_bundles: bool) -> "EvalEngine":
        run, job = self.run, self.run.job
        environment.configure(run.planned.baseline.device)
        from quantcal_worker.engine.eval_engine import EvalEngine, compute_capability

        capability = compute_capability()
        gpu_capability.check_gpu_can_serve(job.spec, job.plan, capability)
        if run.is_quantized and (
            reason := gpu_capability.why_unfit(job.spec, job.plan, capability)
        ):
            raise NoKernelError(Cause.INVALID_MODEL, reason)
        if run.is_quantized and run.mode.has_probes:
            self._rounding = choose_rounding(job.layout.plan, capability)
        arguments = run.engine_arguments(model.wait_until_loadable(), spans_bundles=spans_bundles)
        with self._rounding.while_starting():
            return EvalEngine.start(arguments | self._rounding.arguments)

    def _measure_checkpoint(self, engine: "EvalEngine") -> Measurement:
        run, notes = self.run, []
        rules = fake_quant_rules(run.job.layout, run.scales) if run.emulated else None
        if self._rounding.needs_probes:
            rules = input_rules(run.job.layout.plan, run.scales)
        if rules and (missing := engine.fake_quantize(rules)):
            notes.append(f"the input of {and_more(missing)} was not found, and so not rounded")
        results = {each.key: each.measure_checkpoint(engine) for each in evaluations_of(run)}
        return Measurement(
            emulated=run.emulated,
            input_rounding=self._rounding.description,
            notes=notes,
            results=results,
        )


def _measure_source(engine: "EvalEngine", units: list[SourceUnit]) -> None:
    tokens = sum(unit.tokens for unit in units)
    with progress.track("Measuring the source, tokens", tokens) as advance:
        for unit in units:
            unit.store(unit.measure(engine))
            advance(unit.tokens)
