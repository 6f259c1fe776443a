"""When a checkpoint is measured by the arithmetic of its loader, for want of the loader itself.

`checkpoint.restoring` gives a plain model the stored weights, and `rounding` rounds its inputs.
"""

from quantcal_worker.checkpoint import modules
from quantcal_worker.checkpoint.blueprint import Blueprint
from quantcal_worker.checkpoint.methods import Number
from quantcal_worker.planning.plan import Device


def why_emulated(blueprint: Blueprint, device: Device) -> str | None:
    if unknown := blueprint.format.unknown_to_vllm(blueprint.kv_forms):
        return f"vLLM has no loader for {unknown}"
    if device != "cpu":
        return None
    if any(modules.experts_of(group.name) for group in blueprint.selection.groups):
        return "vLLM has no kernel for quantized experts on this CPU"
    return "vLLM has no kernel for w4a8 on a CPU" if blueprint.scheme == "w4a8" else None


def unfit_gpu(blueprint: Blueprint, capability: int | None) -> str | None:
    """Without FP8 arithmetic vLLM would load the weights, and leave the inputs in 16 bits."""
    inputs = (group.method.inputs for group in blueprint.selection.groups)
    if (
        capability
        and capability < 89
        and any(each and each.number is Number.FP8 for each in inputs)
    ):
        return f"a GPU of compute capability {capability / 10} has no FP8 arithmetic"
    return None
