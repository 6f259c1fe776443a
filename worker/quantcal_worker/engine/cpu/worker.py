"""Adapts vLLM's CPU worker to our kernels and the Ray executor, and spares it slow work."""

import gc
import sys
from collections import defaultdict
from typing import Any

import torch
from vllm.v1.worker.cpu.utils import CPUKVBlockZeroer
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.sample import gumbel, logprob, sampler

from quantcal_worker.engine.cpu.delta_net import replace_core
from quantcal_worker.engine.cpu.experts import register_experts
from quantcal_worker.engine.cpu.linear import register_kernels
from quantcal_worker.engine.cpu.quantized_experts import register_quantized_experts


class TorchCpuWorker(CPUWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # The Ray executor puts GPU ids here, which a CPU worker would take for NUMA nodes.
        vllm_config.parallel_config.assigned_physical_gpu_ids = None
        register_kernels()
        register_experts()
        register_quantized_experts()
        if vllm_config.model_config.quantization:  # Others are spared importing those methods.
            from quantcal_worker.engine.cpu.microscaling import register_microscaling

            register_microscaling()
        replace_core()
        if vllm_config.model_config.use_mla:  # Other models are spared importing DeepSeek's.
            from quantcal_worker.engine.cpu.sparse_mla import replace_indexer

            replace_indexer()
        sampler.gumbel_sample = _sample
        # Interpreted, these two kernels take far longer than the model.
        logprob.compute_token_logprobs = _log_probabilities
        logprob._ranks_kernel = defaultdict(lambda: _count_ranks)
        # Hybrid models clear each new cache block, by default with an interpreted Triton kernel.
        model_runner.KVBlockZeroer = CPUKVBlockZeroer
        super().__init__(vllm_config, *args, **kwargs)
        # vLLM does this on a GPU. Without it, each garbage collection while the model loads walks
        # every imported module.
        gc.freeze()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if draft := getattr(self.speculative_config, "draft_model_config", None):
            # Nemotron-H's draft builds `eh_proj` in the saved type, even if the rest is float32.
            draft.hf_config.dtype = draft.dtype
        super().load_model(*args, **kwargs)
        # Qwen's towers interpolate position embeddings with a Triton kernel. Triton's interpreter
        # has no bfloat16 arithmetic, and would give NaN.
        if qwen := sys.modules.get("vllm.model_executor.models.qwen3_vl"):
            vars(qwen)["triton_pos_embed_interpolate"] = qwen.pos_embed_interpolate_native


def _sample(
    logits: torch.Tensor, requests: torch.Tensor, temperatures: torch.Tensor, *args: Any, **kw: Any
) -> torch.Tensor:
    """Samples greedily in PyTorch, because vLLM's kernel is slow in Triton's interpreter."""
    if not temperatures[requests].any():
        return logits.argmax(-1)
    sampled: torch.Tensor = gumbel.gumbel_sample(logits, requests, temperatures, *args, **kw)
    return sampled


def _log_probabilities(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return logits.float().log_softmax(-1).gather(1, tokens.long())


def _count_ranks(
    ranks: torch.Tensor,
    logits: torch.Tensor,
    _stride: int,
    tokens: torch.Tensor,
    *_: Any,
    **__: Any,
) -> None:
    """Stands in for a Triton kernel, which is indexed by its grid and then called."""
    ranks.copy_((logits >= logits.gather(1, tokens.long()[:, None])).sum(1))
