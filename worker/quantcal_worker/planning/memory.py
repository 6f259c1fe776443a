"""Computes the least memory that a job's engines need, and refuses a job that cannot have it."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.sizes import format_size, parse_size
from quantcal_worker.model.names import tower_of
from quantcal_worker.model.source import SourceModel
from quantcal_worker.model.tensor_parallel import working_sizes
from quantcal_worker.plan.types import Device, Plan
from quantcal_worker.planning.defaults import resolve_dtype
from quantcal_worker.quantization.layout import Layout


@dataclass(frozen=True)
class Footprint:
    """The size of one model's weights in an engine, without the cache and the activations."""

    name: str
    size: int
    tensor_parallel: int
    field: str
    """The spec field that sets the tensor-parallel size."""
    sizes: Sequence[int]
    """The tensor-parallel sizes that can run the model."""

    @property
    def per_device(self) -> int:
        return self.size // self.tensor_parallel

    def sizes_within(self, usable: float) -> list[int]:
        """Returns the tensor-parallel sizes at which each device holds less than `usable` bytes."""
        return [size for size in self.sizes if self.size / size < usable]


def footprints(
    spec: Spec, plan: Plan, source: SourceModel, layout: Layout | None, device: Device
) -> list[Footprint]:
    """Returns the footprints of the source and of the checkpoint, if engines load them."""
    if not (plan.units or plan.verification):
        return []
    size, width = _source_bytes(spec, plan, source, device), spec.parallelism.tensor_parallel
    sizes = working_sizes(source.config, width, spec.parallelism.expert_parallel)
    found = [Footprint("source", size, width, "parallelism.tensorParallel", sizes)]
    if layout and (planned := plan.verification) and not planned.emulated:
        size = layout.size_bytes - (0 if planned.baseline.draft else _draft_bytes(source))
        field, sizes = "verification.tensorParallel", layout.plan.tensor_parallel_sizes
        found.append(Footprint("checkpoint", size, planned.tensor_parallel, field, sizes))
    return found


def check_fits(
    spec: Spec, plan: Plan, source: SourceModel, layout: Layout | None, *, on_this_cpu: bool
) -> None:
    """Refuses a job whose weights alone exceed this machine's memory, or its GPUs'."""
    if on_this_cpu:
        _check_host(spec, plan, footprints(spec, plan, source, layout, "cpu"))
    elif spec.engine.device != "cpu":
        _check_gpus(spec, footprints(spec, plan, source, layout, "cuda"))


def usable_bytes(spec: Spec, whole: int) -> float:
    """With a cache of a given size, vLLM does not hold the weights to its share of a GPU."""
    is_capped = not any(re.search("kv.?cache.?memory", name, re.I) for name in spec.engine.args)
    return whole * spec.engine.gpu_memory_utilization if is_capped else whole


def _check_gpus(spec: Spec, models: Sequence[Footprint]) -> None:
    if not spec.parallelism.gpu_memory or any("offload" in name for name in spec.engine.args):
        return
    whole = parse_size(spec.parallelism.gpu_memory)
    usable = usable_bytes(spec, whole)
    for model in models:
        if model.per_device >= usable:
            fitting = list(map(str, model.sizes_within(usable)))
            advice = f"These sizes can hold it: {', '.join(fitting)}"
            raise StageError(
                Cause.INVALID_PARALLELISM,
                f"the {model.name}'s weights need {format_size(model.per_device)} on each GPU at "
                f"{model.field} {model.tensor_parallel}, and vLLM may use "
                f"{format_size(int(usable))} of its {format_size(whole)}. "
                f"{advice if fitting else 'No size can hold it'}",
            )


def _check_host(spec: Spec, plan: Plan, models: Sequence[Footprint]) -> None:
    replicas = spec.parallelism.data_parallel if plan.units else 1
    needed = max((model.size for model in models), default=0) * replicas
    if needed > (whole := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise StageError(
            Cause.INVALID_PARALLELISM,
            f"on a CPU at DP={replicas} the weights need {format_size(needed)}, and this machine "
            f"has {format_size(whole)}: use GPUs, fewer replicas, or engine.dtype: bfloat16",
        )


def _source_bytes(spec: Spec, plan: Plan, source: SourceModel, device: Device) -> int:
    value_bytes = 4 if resolve_dtype(spec, source.config, device) == "float32" else 2
    if spec.engine.dummy_weights:
        return source.config.fewest_parameters * (
            1 if source.config.fp8_block_width else value_bytes
        )
    has_draft = plan.verification.baseline.draft if plan.verification else plan.coverage.mtp
    engines = (plan.engine_settings, plan.verification and plan.verification.baseline)
    has_images = any(each and each.images for each in engines)
    unused = source.config.draft_prefixes(except_served=has_draft)
    return sum(
        math.prod(tensor.shape) * (1 if tensor.dtype.startswith(("F8", "U8")) else value_bytes)
        for name, tensor in source.tensors.items()
        if not name.startswith(unused) and (has_images or not tower_of(name))
    )


def _draft_bytes(source: SourceModel) -> int:
    drafts = source.config.draft_prefixes()
    return sum(tensor.size for name, tensor in source.tensors.items() if name.startswith(drafts))
