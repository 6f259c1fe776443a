"""vLLM's CPU platform, pointed at our operators and our attention."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform

from quantcal_worker.engine.cpu.operators import register_operators


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        register_operators()

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        # Norms, activations and rotary embeddings then take their PyTorch form.
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: Any,
        num_heads: int | None = None,
    ) -> str:
        return "quantcal_worker.engine.cpu.attention.TorchAttentionBackend"
