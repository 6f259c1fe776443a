"""Tells whether a GPU can serve the checkpoint. Each stage asks as soon as it sees a GPU."""

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.common.errors import StageError
from quantcal_worker.engine.cuda_toolkit import can_run_flashinfer
from quantcal_worker.plan.types import Plan
from quantcal_worker.quantization.plan import FP8_CAPABILITY


class UnfitGpuError(StageError):
    """The GPU could not serve the checkpoint, and the job does not allow emulation."""


def why_unfit(spec: Spec, plan: Plan, capability: int | None) -> str | None:
    """Returns why a GPU cannot serve the checkpoint, unless the plan already emulates it."""
    if not plan.verification or plan.verification.emulated:
        return None
    if capability and plan.min_capability and capability < plan.min_capability:
        return f"a GPU of compute capability {capability / 10} has no FP8 arithmetic"
    has_fp8_cache = spec.quantization and spec.quantization.kv_cache
    if has_fp8_cache and capability and capability < FP8_CAPABILITY and not can_run_flashinfer():
        return (
            f"on a GPU of compute capability {capability / 10} only FlashInfer reads an FP8 KV "
            "cache, and it needs a CUDA toolkit, which is not installed"
        )
    return None


def check_gpu_can_serve(spec: Spec, plan: Plan, capability: int | None) -> None:
    """Ends a job as soon as it sees a GPU of the kind that is to verify its checkpoint."""
    if not spec.verification.allow_emulation and (reason := why_unfit(spec, plan, capability)):
        raise UnfitGpuError(Cause.NOT_SERVABLE, unservable_message(reason))


def unservable_message(reason: str) -> str:
    return (
        f"the checkpoint cannot be served on these GPUs: {reason}. Verify it on others, choose "
        "another scheme, or set verification.allowEmulation to publish it unserved"
    )
