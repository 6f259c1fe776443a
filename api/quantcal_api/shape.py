"""Which stages a job has, which pods each runs as, and what those hold.

The operator makes its children by this, and `quantcal plan` shows them.
"""

from typing import Final, NamedTuple

from quantcal_api.locations import model_uri, split_claim
from quantcal_api.outcome import PlanSummary
from quantcal_api.pods import Role
from quantcal_api.spec import Parallelism, Spec
from quantcal_api.status import Stage

GPU: Final = "nvidia.com/gpu"

ENGINE_ROLES: Final = (Role.CALIBRATE, Role.VERIFY)
"""Their pods run the model, and so hold its GPUs."""

RAY_ROLES: Final = (Role.HEAD, *ENGINE_ROLES)
"""Those that a RayCluster's pods can have."""


class Shape(NamedTuple):
    job: Role
    """The role of the Job's pods."""
    workers: Role | None = None
    """The role of Ray's workers, if there is a RayCluster."""

    @property
    def roles(self) -> tuple[Role, ...]:
        return (self.job, Role.HEAD, self.workers) if self.workers else (self.job,)


def stages_of(spec: Spec) -> list[Stage]:
    wanted = {
        Stage.CALIBRATE: not spec.calibration.from_,
        Stage.MERGE: not spec.calibration.from_,
        Stage.QUANTIZE: spec.quantization is not None,
        Stage.VERIFY: spec.verifies,
    }
    return [stage for stage in Stage if wanted.get(stage, True)]


def shape_of(stage: Stage, spec: Spec, plan: PlanSummary | None) -> Shape:
    match stage:
        case Stage.CALIBRATE:
            return Shape(Role.DRIVER, workers=Role.CALIBRATE)
        case Stage.VERIFY if plan and plan.measured:
            return Shape(Role.DRIVER)
        case Stage.VERIFY if spec.verification_parallelism.hosts_per_replica > 1:
            return Shape(Role.DRIVER, workers=Role.VERIFY)
    return Shape(Role(stage))


def parallelism_of(spec: Spec, engines: Role) -> Parallelism:
    return spec.verification_parallelism if engines is Role.VERIFY else spec.parallelism


def gpus(spec: Spec, role: Role) -> int | str:
    if role is Role.QUANTIZE:
        # Only if they are asked for under this role, and not for all pods at once.
        asked = spec.pods.quantize.resources
        return asked.limits.get(GPU) or asked.requests.get(GPU, 0)
    holds_gpus = role in ENGINE_ROLES and spec.engine.device != "cpu"
    return parallelism_of(spec, role).gpus_per_host if holds_gpus else 0


def cached_bytes(spec: Spec, role: Role, plan: PlanSummary) -> int:
    """The most that the pod keeps in its cache folder at once."""
    mounted = spec.model.cache_claim is not None or split_claim(spec.model.uri) is not None
    source = plan.model_bytes if role in ENGINE_ROLES and not mounted else 0
    if role is Role.VERIFY and split_claim(model_uri(spec.output)) is None:
        return source + (plan.checkpoint_bytes or 0)
    return source
