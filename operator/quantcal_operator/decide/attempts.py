"""Records stages, attempts and faults in the status, which is the operator's only memory."""

from datetime import datetime, timedelta
from typing import Final

from quantcal_api.locations import model_uri, report_uri, statistics_uri
from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_api.stages import STAGES, Phase, Stage, stages_of
from quantcal_api.status import Attempt, Outputs, Reason, Retry, StageStatus, Status
from quantcal_operator.common.labels import attempt_label
from quantcal_operator.decide.attempt_state import RetryClass, Stopped
from quantcal_operator.observed.state import Observed

# The backoff is the same as a batch Job's. No GPU is held during it.
_FIRST_BACKOFF_SECONDS: Final = 10
_LONGEST_BACKOFF_SECONDS: Final = 360
_FREE_FRUITLESS_ATTEMPTS: Final = 3
_PAUSE_SECONDS: Final = 2
"""The wait after an interruption, so that the status shows it before anything new is created."""


def next_stage(status: Status, spec: Spec) -> Stage | None:
    if status.phase is Phase.SUCCEEDED:
        return None  # A job stays finished even if an upgrade has added a stage.
    return next((stage for stage in stages_of(spec) if stage not in status.completed_stages), None)


def running_attempt(status: Status) -> str | None:
    """Returns the attempt label of the resources that should exist now."""
    if status.attempt is None:
        return None
    return attempt_label(status.stages[-1].name, status.stages[-1].attempts)


def begin_attempt(status: Status, stage: Stage, now: datetime) -> Status:
    if not status.stages or status.stages[-1].name is not stage:
        status = _with_entry(status, stage, now)
    status = update_stage(status, attempts=status.stages[-1].attempts + 1)
    return status.replace(attempt=Attempt(samples_before=_samples_done(status)), retry=None)


def begin_round(status: Status, stopped: Stopped, now: datetime) -> Status:
    """Sends the job back to the quantize stage, since its search has chosen other schemes."""
    status = end_attempt(status, Stopped(stopped.diagnosis, RetryClass.INTERRUPTION), now)
    status = _with_entry(update_stage(status, completion_time=now), Stage.QUANTIZE, now)
    return status.replace(search_round=(status.search_round or 1) + 1)


def _with_entry(status: Status, stage: Stage, now: datetime) -> Status:
    """The attempts count on through a search's rounds, because resources are named after them."""
    earlier = max((each.attempts for each in status.stages if each.name is stage), default=0)
    entry = StageStatus(name=stage, start_time=now, attempts=earlier)
    return status.replace(stages=[*status.stages, entry])


def classify(status: Status, stopped: Stopped, *, progressed: bool) -> tuple[Status, Stopped]:
    """Resolves `RetryClass.UNCLEAR` by how many attempts in a row have stored no work."""
    if progressed:
        status = update_stage(status, fruitless_attempts=0)
    if stopped.retry_class is not RetryClass.UNCLEAR:
        return status, stopped
    streak = 0 if progressed else status.stages[-1].fruitless_attempts + 1
    if streak <= _FREE_FRUITLESS_ATTEMPTS:
        stopped = Stopped(stopped.diagnosis, RetryClass.INTERRUPTION)
    else:
        stopped = Stopped(stopped.diagnosis._replace(reason=Cause.WORKER_FAULT), RetryClass.FAULT)
    return update_stage(status, fruitless_attempts=streak), stopped


def end_attempt(status: Status, stopped: Stopped, now: datetime) -> Status:
    stage, (cause, message) = status.stages[-1], stopped.diagnosis
    if stopped.retry_class is RetryClass.INTERRUPTION:
        retry = Retry(reason=cause, message=message, time=now + timedelta(seconds=_PAUSE_SECONDS))
        return status.replace(attempt=None, retry=retry)
    seconds = min(_FIRST_BACKOFF_SECONDS * 2**stage.faults, _LONGEST_BACKOFF_SECONDS)
    retry = Retry(
        reason=Reason.RETRYING,
        message=f"Attempt {stage.attempts} at {stage.name} had a fault. {cause}: {message}",
        time=now + timedelta(seconds=seconds),
    )
    status = update_stage(status, faults=stage.faults + 1, last_fault=f"{cause}: {message}")
    return status.replace(attempt=None, retry=retry)


def record_finished(observed: Observed, status: Status, spec: Spec) -> Status:
    """Records the current stage as finished if its Job is, and skips stages that are stored."""
    attempt = running_attempt(status)
    if attempt is None or not observed.of_attempt(attempt).finished:
        return status
    if (plan := status.plan or observed.of_attempt(attempt).reported_plan) is None:
        return status
    status = update_stage(status, completion_time=observed.now).replace(attempt=None, plan=plan)
    while (stage := next_stage(status, spec)) and STAGES[stage].is_stored(plan):
        stored = StageStatus(name=stage, start_time=observed.now, completion_time=observed.now)
        status = status.replace(stages=[*status.stages, stored])
    if Stage.SEARCH in status.completed_stages:
        status = status.replace(search_round=status.search_round or plan.search_round or 1)
    return record_outputs(status, spec)


def record_outputs(status: Status, spec: Spec, *, rejected: bool = False) -> Status:
    """Records the URIs of the results that are in place.

    The last stage writes the report, and publishes the checkpoint unless it rejects it. A job that
    replaces earlier results keeps its own in a staging folder until it succeeds.
    """
    if (Stage.MERGE if spec.calibrates else Stage.PREPARE) not in status.completed_stages:
        return status
    done = next_stage(status, spec) is None
    staged = not done and status.plan is not None and status.plan.replaces
    has_report = done or rejected
    outputs = Outputs(
        calibration=None if staged and spec.calibrates else statistics_uri(spec),
        model=model_uri(spec.output) if done and spec.quantization else None,
        report=report_uri(spec.output, staged=staged) if has_report else None,
    )
    return status if outputs == Outputs() else status.replace(outputs=outputs)


def update_stage(status: Status, **fields: object) -> Status:
    """Returns the status with other values in the entry of its latest stage."""
    return status.replace(stages=[*status.stages[:-1], status.stages[-1].replace(**fields)])


def _samples_done(status: Status) -> int:
    return status.progress.samples_done if status.progress else 0
