"""Implements DeepSeek's sparse attention in PyTorch. vLLM has no CPU kernel for it.

An indexer scores the earlier tokens with small FP8 keys of its own, and MLA then attends only to
the best of them. Both caches are [blocks, positions in a block, entry].
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, CPUMLAImpl

from quantcal_worker.common import fp8
from quantcal_worker.engine.cpu.attention import PlainMetadataBuilder

_FP8 = torch.float8_e4m3fn
_SMALLEST_AMAX = 1e-4
"""This keeps the scale of a row of zeros positive."""


def replace_indexer() -> None:
    """Puts ours in place of the GPU kernels that DeepSeek's `Indexer` module uses."""
    deepseek_v2.SparseAttnIndexer = _TopK
    deepseek_v2.DeepseekV32IndexerBackend = _IndexerBackend
    deepseek_v2.per_token_group_quant_fp8 = lambda rows, *_, **__: _quantize(rows)


@dataclass
class _Metadata:
    """vLLM's MLA layer reads these counts. It absorbs `kv_b_proj` for the tokens of decodes."""

    batch: Any
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0

    def requests(self, cache: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yields each request's rows in the batch, and its entries in `cache`."""
        block_size = cache.shape[1]
        for request, (start, stop) in enumerate(pairwise(self.batch.query_start_loc.tolist())):
            positions = torch.arange(int(self.batch.seq_lens[request]))
            blocks = self.batch.block_table_tensor[request, positions // block_size].long()
            yield slice(start, stop), cache[blocks, positions % block_size]


class _MetadataBuilder(PlainMetadataBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> _Metadata:
        batch = common_attn_metadata
        return _Metadata(batch, batch.num_actual_tokens, batch.num_actual_tokens, batch.num_reqs)


class TorchSparseMlaBackend(CPUMLABackend):
    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @staticmethod
    def get_builder_cls() -> type:
        return _MetadataBuilder

    @staticmethod
    def get_impl_cls() -> type:
        return _SparseMla


class _IndexerBackend(deepseek_v2.DeepseekV32IndexerBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return list(CPUMLABackend.get_supported_kernel_block_sizes())

    @staticmethod
    def get_builder_cls() -> type:
        return _MetadataBuilder


class _TopK(torch.nn.Module):
    """Writes the positions that each token attends to into the model's buffer, padded with -1."""

    def __init__(self, k_cache: Any, *arguments: Any) -> None:
        super().__init__()
        self.k_cache = k_cache
        *_, self.topk_indices_buffer = arguments

    def forward(
        self, hidden: torch.Tensor, queries: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor
    ) -> None:
        if (layers := get_forward_context().attn_metadata) is None:  # A profiling pass.
            return
        metadata, cache, size = layers[self.k_cache.prefix], self.k_cache.kv_cache, keys.shape[1]
        # An entry is the bytes of a key, and then those of its scale.
        new = torch.cat([part.view(torch.uint8) for part in _quantize(keys)], dim=1)
        slots = metadata.batch.slot_mapping[: len(keys)]
        cache[slots // cache.shape[1], slots % cache.shape[1]] = new
        for rows, entries in metadata.requests(cache):
            known = entries[:, :size].view(_FP8).float() * entries[:, size:].view(torch.float32)
            _choose(queries[rows].float(), known, weights[rows], self.topk_indices_buffer[rows])


def _choose(
    queries: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor, chosen: torch.Tensor
) -> None:
    """Fills `chosen` for a request's last tokens, whose queries are [tokens, heads, head size]."""
    positions = torch.arange(len(keys))
    scores = torch.where(positions[-len(queries) :, None] >= positions, 0.0, -torch.inf)
    for query, weight in zip(queries.unbind(1), weights.unbind(1), strict=True):
        scores += weight[:, None] * (query @ keys.T).relu()
    best, indices = scores.topk(min(chosen.shape[1], len(keys)))
    chosen.fill_(-1)[:, : best.shape[1]] = indices.where(best > -torch.inf, -1)


def _quantize(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the rows in FP8, and their scales, which are powers of two as on a GPU."""
    amax = rows.abs().amax(-1, keepdim=True).float().clamp(min=_SMALLEST_AMAX)
    scales = (amax / torch.finfo(_FP8).max).log2().ceil().exp2()
    return fp8.quantize(rows, scales), scales


class _SparseMla(CPUMLAImpl, SharedTopkIndicesBuffer):
    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.kv_cache_dtype.startswith("fp8"):
            raise NotImplementedError("MLA with an FP8 cache needs a GPU: set engine.device: cuda")
        self.init_topk_indices_buffer(self.indexer, kwargs.get("topk_indices_buffer"))

    def record_logical_topk_ready(self) -> None:
        """Does nothing. On a GPU this lets another stream wait for the indexer."""

    def forward_mqa(
        self, q: tuple[torch.Tensor, torch.Tensor], cache: torch.Tensor, metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, None]:
        """All heads share a cache entry, which is the key. Its first part is the value."""
        queries, outputs = torch.cat(q, dim=-1).float().transpose(0, 1), []
        for rows, entries in metadata.requests(cache):
            chosen = self.topk_indices_buffer[rows].long()
            # The padding of -1 lands in a spare last column.
            visible = torch.zeros(len(chosen), len(entries) + 1, dtype=torch.bool)
            visible[torch.arange(len(chosen))[:, None], chosen] = True
            keys = entries.float().expand(1, self.num_heads, -1, -1)
            attended = scaled_dot_product_attention(
                queries[None, :, rows], keys, keys, visible[:, :-1], scale=self.scale
            )
            outputs.append(attended[0, ..., : self.kv_lora_rank].transpose(0, 1))
        return torch.cat(outputs).to(cache.dtype), None
