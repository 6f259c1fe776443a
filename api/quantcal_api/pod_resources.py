"""What a job's pods hold in a cluster: GPUs, CPU, memory and disk.

The operator builds its manifests from these figures, and `quantcal plan` shows them.
"""

from collections.abc import Mapping
from typing import Final

from quantcal_api.locations import model_uri, split_claim
from quantcal_api.outcome import PlanSummary
from quantcal_api.pods import Role
from quantcal_api.spec import Parallelism, Spec
from quantcal_api.stages import STAGES, Stage, Topology

GPU: Final = "nvidia.com/gpu"

ENGINE_ROLES: Final = tuple(Role(stage) for stage in STAGES if STAGES[stage].runs_model)
"""The roles of the pods that run the model, and so hold its GPUs."""

RAY_ROLES: Final = (Role.HEAD, *ENGINE_ROLES)
"""The roles that a RayCluster's pods can have."""

DEFAULT_REQUESTS: Final[Mapping[Role, Mapping[str, str]]] = {
    Role.HEAD: {"cpu": "500m", "memory": "2Gi"},
    Role.DRIVER: {"cpu": "500m", "memory": "2Gi"},
    **{Role(stage): definition.requests for stage, definition in STAGES.items()},
}


def topology_of(stage: Stage, spec: Spec, plan: PlanSummary | None) -> Topology:
    return STAGES[stage].topology(spec, plan)


def parallelism_of(spec: Spec, role: Role) -> Parallelism:
    """Returns the parallelism of the engines that the pods of one of `ENGINE_ROLES` run."""
    return spec.verification_parallelism if role is Role.VERIFY else spec.parallelism


def keeps_quantize_off_gpus(spec: Spec) -> bool:
    """Tells whether the quantize pods are given no GPU, or nodes that may have none."""
    own = spec.pods.quantize
    if (asked := own.resources.limits.get(GPU, own.resources.requests.get(GPU))) is not None:
        return str(asked) == "0"
    return bool(own.node_selector or own.affinity)


def as_planned(spec: Spec, plan: PlanSummary | None) -> Spec:
    """Returns the spec from which pods are built. A plan that refines on a GPU changes it."""
    if not plan or plan.refines_on != "cuda" or keeps_quantize_off_gpus(spec):
        return spec
    pods = spec.pods.with_quantize_beside_calibrate()
    asked = pods.quantize.resources
    resources = asked.replace(limits=asked.limits | {GPU: gpus(spec, Role.QUANTIZE) or 1})
    return spec.replace(pods=pods.replace(quantize=pods.quantize.replace(resources=resources)))


def gpus(spec: Spec, role: Role) -> int | str:
    """Returns the number of GPUs that each pod of a role holds."""
    if role is Role.QUANTIZE:
        # A GPU among the settings for all pods is meant for the engines, and not for these.
        asked = spec.pods.quantize.resources
        return asked.limits.get(GPU) or asked.requests.get(GPU, 0)
    holds_gpus = role in ENGINE_ROLES and spec.engine.device != "cpu"
    return parallelism_of(spec, role).gpus_per_host if holds_gpus else 0


def cached_bytes(spec: Spec, role: Role, plan: PlanSummary) -> int:
    """Returns the most bytes that a pod of a role keeps in its cache folder at once."""
    mounted = spec.model.cache_claim is not None or split_claim(spec.model.uri) is not None
    source = plan.model_bytes if role in ENGINE_ROLES and not mounted else 0
    if role is Role.VERIFY and split_claim(model_uri(spec.output)) is None:
        return source + (plan.checkpoint_bytes or 0)
    return source
