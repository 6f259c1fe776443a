"""Which pods a stage runs as: those of a Job alone, or a driver beside a RayCluster."""

from typing import Final, NamedTuple

from quantcal_api.outcome import PlanSummary
from quantcal_api.pods import Role
from quantcal_api.spec import Parallelism, Spec
from quantcal_api.status import Stage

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
