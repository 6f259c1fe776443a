"""Points vLLM's CPU platform at our operators, our attention and our worker."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from quantcal_worker.engine.cpu.operators import register_operators


class TorchCpuPlatform(CpuPlatform):
    # A GPU is the only kind of device that vLLM's Ray executor can both reserve and look up.
    ray_device_key = "GPU"

    @classmethod
    def import_kernels(cls) -> None:
        register_operators()

    @classmethod
    def get_moe_backends(cls) -> dict[str, Any]:
        # vLLM's layers cannot be imported until it has a platform.
        from quantcal_worker.engine.cpu.quantized_experts import W8A8Experts

        return {"torch": W8A8Experts}

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.worker_cls = "quantcal_worker.engine.cpu.worker.TorchCpuWorker"
        # Norms, activations and rotary embeddings then take their PyTorch form.
        vllm_config.compilation_config.custom_ops = ["none"]
        scheduler = vllm_config.scheduler_config
        if not scheduler.enable_chunked_prefill:
            # MLA turns chunking off. vLLM then raises its token budget, but not this copy of it.
            scheduler.max_num_scheduled_tokens = scheduler.max_num_batched_tokens
        model = vllm_config.model_config
        if model is not None and model.is_mm_prefix_lm and scheduler.is_multimodal_model:
            # An image's tokens see each other, so one step must hold them all, as on a GPU.
            scheduler.disable_chunked_mm_input = True

    @classmethod
    def get_kv_cache_config_builder_cls(cls, vllm_config: Any) -> str:
        return "quantcal_worker.engine.cpu.cache.FittedCacheBuilder"

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.use_sparse:
            return "quantcal_worker.engine.cpu.sparse_mla.TorchSparseMlaBackend"
        if attn_selector_config.use_mla:
            return str(AttentionBackendEnum.CPU_MLA.get_path())
        return "quantcal_worker.engine.cpu.attention.TorchAttentionBackend"
