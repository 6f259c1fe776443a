"""How an attempt stands, as far as its batch Job tells. Only its own children are seen here."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Final

from quantcal_api.status import Phase, Reason, Stage
from quantcal_operator.children.blueprint import Blueprint
from quantcal_operator.children.identity import Manifest
from quantcal_operator.children.stage_job import stage_job
from quantcal_operator.decide.diagnosis import Why, culprit, why_job_failed, why_waiting
from quantcal_operator.decide.verdict import Blame, Ended, Going, Verdict
from quantcal_operator.observed import Observed
from quantcal_operator.observed.pods import Pod
from quantcal_operator.observed.workloads import StageJob

PHASES: Final = {
    Stage.PREPARE: Phase.PREPARING,
    Stage.CALIBRATE: Phase.CALIBRATING,
    Stage.MERGE: Phase.MERGING,
    Stage.QUANTIZE: Phase.QUANTIZING,
    Stage.VERIFY: Phase.VERIFYING,
}
WAITING_PHASES: Final = PHASES | {Stage.CALIBRATE: Phase.PROVISIONING}
"""While a stage has no Job."""

_LAST_WORD: Final = timedelta(seconds=30)


def judge_batch(seen: Observed, blueprint: Blueprint) -> Verdict:
    phase, pods = PHASES[blueprint.stage], seen.pods_of(blueprint.shape.job)
    if not seen.jobs:
        return to_create(phase, stage_job(blueprint))
    (job,) = seen.jobs
    if job.complete and not (blueprint.plan or seen.plan_left):
        return _without_a_plan(job, pods)
    if ended := _stopped_short(job, pods, seen.now):
        return ended

    # Between the end of its last pod and its own, a Job is still at work.
    phases = {pod.phase for pod in pods if not pod.disrupted}
    running = job.complete or "Running" in phases or (bool(phases) and "Pending" not in phases)
    if running:
        well = Why(Reason.RUNNING, f"Job {job.name} is running")
    else:
        well = Why(Reason.STARTING, f"Waiting for the pods of Job {job.name}")
    return Going(phase, why_waiting(job, pods, seen.warnings) or well, running)


def to_create(phase: Phase, *children: Manifest) -> Going:
    last = children[-1]
    message = f"Waiting for the pods of {last['kind']} {last['metadata']['name']}"
    return Going(phase, Why(Reason.STARTING, message), create=children)


def interrupted(message: str) -> Ended:
    return Ended(Why(Reason.INTERRUPTED, message), Blame.NONE)


def _stopped_short(job: StageJob, pods: Sequence[Pod], now: datetime) -> Ended | None:
    # The Job would replace an evicted pod for ever, as it does a preempted one.
    if job.failure is not None or (job.is_active and any(pod.evicted for pod in pods)):
        failed = culprit(pods)
        if failed is None and pods and pods[-1].disrupted:
            return interrupted(f"The node of pod {pods[-1].name} was shut down")
        final = failed and failed.exit and failed.exit.is_final
        return Ended(why_job_failed(job, pods), Blame.FINAL if final else Blame.FAULT)
    # It would also wait for word of a pod's end, which a dead node never sends.
    for pod in pods:
        if pod.is_live and (pod.node_lost or (pod.gone_by or now) + _LAST_WORD < now):
            return interrupted(f"The node of pod {pod.name} has stopped answering")
    return None


def _without_a_plan(prepare: StageJob, pods: Sequence[Pod]) -> Ended:
    if any(pod.phase == "Succeeded" for pod in pods):
        message = f"Job {prepare.name} left no plan: use a worker image of the operator's version"
        return Ended(Why(Reason.POD_FAILED, message), Blame.FINAL)
    return interrupted(f"The pod of Job {prepare.name} went before its plan was read")
