"""Implements quantized routed experts in PyTorch. They round inputs as a GPU's kernels do.

vLLM's own methods load the weights and scales, and leave them as they would for its Triton backend.
"""

import torch
from vllm.model_executor.layers.fused_moe.oracle import int8, int_wna16

from quantcal_api.schemes import QuantDType
from quantcal_worker.engine.cpu.experts import Matmul, TorchExperts
from quantcal_worker.engine.cpu.linear import dequantized
from quantcal_worker.quantization.fake_quant import FakeQuant


class W8A8Experts(TorchExperts):
    """Weights and inputs are both FP8, or both INT8."""

    def _inputs(self, matmul: Matmul, rows: torch.Tensor) -> torch.Tensor:
        dtype = QuantDType.INT8 if self.quant_dtype == torch.int8 else QuantDType.FP8
        scale = self.a1_scale if matmul == "w1" else self.a2_scale
        if scale is None and not (self.per_act_token_quant or self.block_shape):
            # The rows of other ranks' experts are NaN here, and zero on a GPU.
            scale = rows.float().nan_to_num(0).abs().max().clamp(min=1e-10) / dtype.max
        rule = FakeQuant(
            dtype=dtype,
            scales=[] if scale is None else [scale.item()],
            group_size=self.block_shape and self.block_shape[1],
        )
        return rule.apply(rows.float())

    def _weight(self, matmul: Matmul, expert: int, stored: torch.Tensor) -> torch.Tensor:
        scales: torch.Tensor = getattr(self, f"{matmul}_scale")[expert]
        if self.block_shape:
            return dequantized(stored, scales, *self.block_shape)
        return stored.float() * scales


class _PackedExperts(TorchExperts):
    """Weights are unsigned integers of 4 or 8 bits, with a scale for each group."""

    def _weight(self, matmul: Matmul, expert: int, stored: torch.Tensor) -> torch.Tensor:
        if self.w1_zp is not None:
            raise NotImplementedError("experts with zero points need a GPU")
        steps = _nibbles(stored) - 8 if self.quant_config.use_int4_w4a16 else stored.int() - 128
        scales = getattr(self, f"{matmul}_scale")[expert]
        return dequantized(steps, scales, 1, steps.shape[1] // scales.shape[1])


def _nibbles(packed: torch.Tensor) -> torch.Tensor:
    """The low half of a byte comes first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1).int()


def register_quantized_experts() -> None:
    """Only for FP8 does vLLM ask the platform. For the rest, we stand in for one of its kernels."""
    int8.backend_to_kernel_cls = lambda _: [W8A8Experts]
    int_wna16._get_priority_backends = lambda: [int_wna16.WNA16MoEBackend.TRITON]
    int_wna16.TritonWNA16Experts = _PackedExperts
