"""Implements NVFP4, MXFP4 and MXFP8 in PyTorch. Inputs are rounded as Blackwell's kernels do.

vLLM's own methods load the weights and scales, and the kernels here read them as they were stored.
"""

from functools import cache
from typing import Any, ClassVar, Final

import torch
from torch.nn import functional
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.oracle import mxfp8, nvfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4 as mxfp4,
)
from vllm.platforms import PlatformEnum

from quantcal_api.schemes import PRESETS
from quantcal_worker.common import fp4
from quantcal_worker.engine.cpu.experts import Matmul, TorchExperts
from quantcal_worker.engine.cpu.linear import OnAnyCpu, Verdict, dequantized
from quantcal_worker.quantization.fake_quant import FakeQuant

_INPUTS: Final = {
    name: inputs for name, preset in PRESETS.items() if (inputs := preset.scheme.input_activations)
}


def _rounded(scheme: str, inputs: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
    scales = [] if scale is None else [scale.item()]
    return FakeQuant.of(_INPUTS[scheme], scales).apply(inputs.float())


def _weights(stored: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Leaves out NVFP4's global scale."""
    values = fp4.unpack(stored) if stored.dtype == torch.uint8 else stored
    steps = fp4.from_e8m0(scales) if scales.dtype == torch.uint8 else scales
    return dequantized(values, steps, 1, values.shape[1] // scales.shape[1])


class _Linear(OnAnyCpu):
    SCHEME: ClassVar[str]

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        """Does nothing, since a CPU needs no other layout."""

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        weight = _weights(layer.weight, layer.weight_scale)
        weight *= getattr(layer, "weight_global_scale", 1)
        output = functional.linear(self._inputs(layer, x), weight)
        return (output if bias is None else output + bias).to(x.dtype)

    def _inputs(self, layer: Any, x: torch.Tensor) -> torch.Tensor:
        return _rounded(self.SCHEME, x, getattr(layer, "input_global_scale", None))


class _Nvfp4Linear(_Linear, linear.NvFp4LinearKernel):
    SCHEME = "nvfp4"


class _Nvfp4WeightOnlyLinear(_Nvfp4Linear):
    def _inputs(self, layer: Any, x: torch.Tensor) -> torch.Tensor:
        return x.float()


class _Mxfp4Linear(_Linear, linear.MxFp4LinearKernel):
    SCHEME = "mxfp4"


class _Mxfp8Linear(_Linear, linear.Mxfp8LinearKernel):
    SCHEME = "mxfp8"


class _WeightOnlyExperts(TorchExperts):
    """These are gpt-oss's too, whose inputs stay in 16 bits on every GPU before Blackwell."""

    def _weight(self, matmul: Matmul, expert: int, stored: torch.Tensor) -> torch.Tensor:
        weight = _weights(stored, getattr(self, f"{matmul}_scale")[expert])
        global_scales = self.g1_alphas if matmul == "w1" else self.g2_alphas
        return weight if global_scales is None else weight * global_scales[expert]


class _Nvfp4Experts(_WeightOnlyExperts):
    @staticmethod
    def _supports_quant_scheme(weights: Any, inputs: Any) -> bool:
        return inputs is not None

    def _inputs(self, matmul: Matmul, rows: torch.Tensor) -> torch.Tensor:
        return _rounded("nvfp4", rows, 1 / (self.a1_gscale if matmul == "w1" else self.a2_gscale))


class _MxExperts(_WeightOnlyExperts):
    def _inputs(self, matmul: Matmul, rows: torch.Tensor) -> torch.Tensor:
        return _rounded(self.quant_config.weight_quant_dtype, rows)


@cache
def register_microscaling() -> None:
    """Where vLLM has no table to register a kernel in, ours stands in for one of its own."""
    for kernel in (_Nvfp4Linear, _Mxfp4Linear, _Mxfp8Linear):
        linear.register_linear_kernel(kernel, PlatformEnum.CPU, kernel.SCHEME)
    linear.MarlinNvFp4LinearKernel = _Nvfp4WeightOnlyLinear

    # Only for its emulation does vLLM leave the experts' tensors as they were stored.
    nvfp4.backend_to_kernel_cls = lambda backend: (
        [_Nvfp4Experts, _WeightOnlyExperts] if backend.name == "EMULATION" else []
    )
    mxfp8._mxfp8_backend_to_kernel_cls = lambda backend: (
        [_MxExperts] if backend.name == "EMULATION" else []
    )
    mxfp4.MarlinExperts = _MxExperts
    mxfp4.prepare_moe_fp4_layer_for_marlin = lambda layer: None
    cpu_moe.CPUExpertsMxfp4 = _WeightOnlyExperts
    cpu_moe.prepare_mxfp4_moe_layer_for_cpu = lambda *tensors: tensors
