"""The stages of a job. `STAGES` is the one table of them, which the operator and the worker read.

A new stage is one entry in it. Its names go in `Stage`, `Phase` and `Role`, and its pod settings
are a field of `Pods`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Final, NamedTuple

from quantcal_api.outcome import PlanSummary
from quantcal_api.pods import Role
from quantcal_api.spec import Spec


class Stage(StrEnum):
    """The name of a stage, which is also the worker's command for it."""

    PREPARE = "prepare"
    CALIBRATE = "calibrate"
    MERGE = "merge"
    SEARCH = "search"
    QUANTIZE = "quantize"
    VERIFY = "verify"


class Phase(StrEnum):
    PENDING = "Pending"
    PREPARING = "Preparing"
    PROVISIONING = "Provisioning"
    CALIBRATING = "Calibrating"
    MERGING = "Merging"
    SEARCHING = "Searching"
    QUANTIZING = "Quantizing"
    VERIFYING = "Verifying"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"

    @property
    def is_final(self) -> bool:
        return self in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def is_active(self) -> bool:
        return not self.is_final and self is not Phase.SUSPENDED


class Topology(NamedTuple):
    """The pods that run one stage of one job in a cluster."""

    job: Role
    """The role of the batch Job's pods."""
    workers: Role | None = None
    """The role of Ray's workers, if the stage has a RayCluster."""
    shards: int | None = None
    """The number of pods, if the batch Job is an Indexed one."""

    @property
    def roles(self) -> tuple[Role, ...]:
        return (self.job, Role.HEAD, self.workers) if self.workers else (self.job,)


@dataclass(frozen=True)
class StageDefinition:
    phase: Phase
    """The job's phase while the stage runs."""
    requests: Mapping[str, str]
    """The default resource requests of the pods whose role has the stage's name. There are no
    default limits, because a limit that suits one model would kill the pods of a larger one."""
    topology: Callable[[Spec, PlanSummary | None], Topology]
    is_needed: Callable[[Spec], bool] = lambda spec: True
    """Whether a job with this spec has the stage."""
    is_stored: Callable[[PlanSummary], bool] = lambda plan: False
    """Whether an earlier run has stored all of the stage's work, so that it needs no pod."""
    runs_model: bool = False
    """Whether the pods of the stage's own role run vLLM, and so hold the model's GPUs."""
    waiting_phase: Phase | None = None
    """The job's phase while the stage has no batch Job, if that differs from `phase`."""
    cluster_suffix: str | None = None
    """The end of the name of the stage's RayCluster, if it can have one. KubeRay names a Secret
    after the cluster, so the suffix must be unique, and four characters at most."""


def _quantize_topology(spec: Spec, plan: PlanSummary | None) -> Topology:
    shards = spec.quantization.parallelism if spec.quantization else None
    return Topology(Role.QUANTIZE, shards=shards)


def _verify_topology(spec: Spec, plan: PlanSummary | None) -> Topology:
    if plan and plan.measured:
        return Topology(Role.DRIVER)  # Judging stored measurements needs no GPU.
    return _one_replica(spec)


def _search_topology(spec: Spec, plan: PlanSummary | None) -> Topology:
    """Calibration's replicas measure the sensitivities, if the job has any."""
    if spec.calibrates or (plan and not plan.search_tokens):
        return Topology(Role.SEARCH)
    return _one_replica(spec)


def _one_replica(spec: Spec) -> Topology:
    if spec.verification_parallelism.hosts_per_replica > 1:
        return Topology(Role.DRIVER, workers=Role.VERIFY)
    return Topology(Role.VERIFY)


STAGES: Final[Mapping[Stage, StageDefinition]] = {
    Stage.PREPARE: StageDefinition(
        phase=Phase.PREPARING,
        requests={"cpu": "1", "memory": "2Gi"},
        topology=lambda spec, plan: Topology(Role.PREPARE),
    ),
    Stage.CALIBRATE: StageDefinition(
        phase=Phase.CALIBRATING,
        requests={"cpu": "2", "memory": "8Gi"},
        topology=lambda spec, plan: Topology(Role.DRIVER, workers=Role.CALIBRATE),
        is_needed=lambda spec: spec.calibrates,
        is_stored=lambda plan: plan.calibrated,
        runs_model=True,
        waiting_phase=Phase.PROVISIONING,
        cluster_suffix="ray",
    ),
    Stage.MERGE: StageDefinition(
        phase=Phase.MERGING,
        requests={"cpu": "1", "memory": "4Gi"},
        topology=lambda spec, plan: Topology(Role.MERGE),
        is_needed=lambda spec: spec.calibrates,
    ),
    Stage.SEARCH: StageDefinition(
        phase=Phase.SEARCHING,
        requests={"cpu": "1", "memory": "4Gi"},
        topology=_search_topology,
        is_needed=lambda spec: spec.searches,
        is_stored=lambda plan: plan.search_round > 0,
        cluster_suffix="sray",
    ),
    Stage.QUANTIZE: StageDefinition(
        phase=Phase.QUANTIZING,
        requests={"cpu": "2", "memory": "8Gi"},
        topology=_quantize_topology,
        is_needed=lambda spec: spec.quantization is not None,
    ),
    Stage.VERIFY: StageDefinition(
        phase=Phase.VERIFYING,
        requests={"cpu": "2", "memory": "8Gi"},
        topology=_verify_topology,
        is_needed=lambda spec: spec.verifies,
        runs_model=True,
        cluster_suffix="vray",
    ),
}
"""Every stage, in the order in which they run."""


def stages_of(spec: Spec) -> list[Stage]:
    """Returns the stages that a job has, in the order in which they run."""
    return [stage for stage, definition in STAGES.items() if definition.is_needed(spec)]


def runs_model(spec: Spec) -> bool:
    """Tells whether any of a job's stages starts vLLM."""
    return any(STAGES[stage].runs_model for stage in stages_of(spec))
