"""Has verification round NVFP4 and MX inputs as Blackwell's kernels do, on any device.

Left alone, vLLM serves those schemes on other GPUs with inputs that are not rounded, which hides
much of their error.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Final

from quantcal_worker.engine.arguments import Arguments
from quantcal_worker.model.names import experts_of
from quantcal_worker.quantization.plan import QuantizationPlan

_BLACKWELL: Final = 100
_STRICT: Final = "VLLM_STRICT_QUANT_SCHEME"


@dataclass(frozen=True)
class InputRounding:
    description: str | None = None
    """Says for the report what rounds the inputs. It is None for the other schemes."""
    arguments: Arguments = field(default_factory=dict)
    """Overrides the job's own choice of kernels."""
    is_strict: bool = False
    """Whether vLLM must pass over the kernels that would not round the inputs."""
    needs_probes: bool = False

    @contextmanager
    def while_starting(self) -> Iterator[None]:
        """vLLM hands the variable to its workers, and reads it only as it chooses kernels."""
        before = os.environ.get(_STRICT, "0")
        os.environ[_STRICT] = "1" if self.is_strict else before
        try:
            yield
        finally:
            os.environ[_STRICT] = before


def choose_rounding(plan: QuantizationPlan, capability: int | None) -> InputRounding:
    """`capability` is that of the GPU, or None on a CPU."""
    inputs = (group.scheme.input_activations for group in plan.groups)
    if not (kinds := {each.scale_dtype for each in inputs if each and each.scale_dtype}):
        return InputRounding()
    if capability is None:
        return InputRounding("quantcal's CPU kernels rounded the inputs as Blackwell's do")
    has_experts = any(map(experts_of, plan.modules))
    if kinds == {"float8_e4m3fn"}:
        # `moe_backend: emulation` would refuse the experts of a layer that stays in 16 bits, and
        # strictness would refuse a source's MXFP4 experts, which take 16-bit inputs by design.
        is_strict = not plan.has_mxfp4_experts
        if capability >= _BLACKWELL:
            return InputRounding("vLLM's kernels for this GPU rounded the inputs", {}, is_strict)
        return InputRounding(
            "vLLM's emulation kernels rounded the inputs as Blackwell's do, which this GPU's own "
            "kernels do not",
            {"linear_backend": "emulation"},
            is_strict,
        )
    # vLLM has no emulation that rounds MX inputs. Marlin takes them as the probes leave them, and
    # a Blackwell falls back on it too. Its own kernels change nothing by rounding a second time.
    marlin = {"linear_backend": "marlin"} | ({"moe_backend": "marlin"} if has_experts else {})
    return InputRounding(
        "quantcal's probes rounded the inputs as Blackwell's kernels do",
        marlin if capability < _BLACKWELL else {},
        needs_probes=True,
    )
