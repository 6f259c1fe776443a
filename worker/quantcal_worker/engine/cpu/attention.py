"""Implements a decoder's attention over vLLM's paged KV cache in PyTorch.

The cache is [blocks, KV heads, positions in a block, key and value side by side].
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl

from quantcal_worker.common import fp8


class TorchAttentionBackend(CPUAttentionBackend):
    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        return kv_cache_dtype in (None, "auto", "fp8", "fp8_e4m3")

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @staticmethod
    def get_builder_cls() -> type:
        return _MetadataBuilder

    @staticmethod
    def get_impl_cls() -> type:
        return _Attention


@dataclass
class _Metadata:
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    mm_prefix_range: dict[int, list[tuple[int, int]]] | None
    """The first and last positions of each request's images, if their tokens see each other.

    Gemma 4 clears this by name in its global layers.
    """


class PlainMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """This only calls the base class's constructor, which is marked abstract."""
        super().__init__(*args, **kwargs)


class _MetadataBuilder(PlainMetadataBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> _Metadata:
        batch = common_attn_metadata
        return _Metadata(
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table_tensor,
            batch.slot_mapping,
            batch.mm_req_doc_ranges,
        )


class _Attention(CPUAttentionBackendImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.alibi_slopes is not None or self.attn_type != "decoder":
            raise NotImplementedError("ALiBi and text encoders need a GPU: set engine.device: cuda")
        self._stores_fp8 = self.kv_cache_dtype.startswith("fp8")

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        slots = slot_mapping[: len(key)]
        real = slots >= 0
        entries = torch.cat([key, value], dim=-1)[real]
        if self._stores_fp8:
            entries = fp8.quantize(entries, self._scales(layer)).view(kv_cache.dtype)
        block_size = kv_cache.shape[2]
        kv_cache[slots[real] // block_size, :, slots[real] % block_size] = entries

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: _Metadata | None,
        output: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        if attn_metadata is None:  # A profiling pass.
            return output.zero_()
        starts = attn_metadata.query_start_loc.tolist()
        images = attn_metadata.mm_prefix_range or {}
        for request, length in enumerate(attn_metadata.seq_lens.tolist()):
            rows = slice(starts[request], starts[request + 1])
            if rows.start < rows.stop:
                blocks = attn_metadata.block_table[request]
                context = self._context(layer, kv_cache, blocks, length)
                visible = self._visible(layer, len(query[rows]), length, images.get(request, []))
                output[rows] = self._attend(query[rows], context, visible)
        return output

    def _context(
        self, layer: Any, kv_cache: torch.Tensor, blocks: torch.Tensor, length: int
    ) -> torch.Tensor:
        """Returns one request's keys and values, as [positions, KV heads, key and value]."""
        positions, block_size = torch.arange(length), kv_cache.shape[2]
        entries = kv_cache[blocks[positions // block_size].long(), :, positions % block_size]
        if self._stores_fp8:
            return entries.view(torch.float8_e4m3fn).float() * self._scales(layer)
        return entries.float()

    def _visible(
        self, layer: Any, queries: int, length: int, images: list[tuple[int, int]]
    ) -> torch.Tensor:
        """Returns which of a request's positions each of its last `queries` tokens attends to."""
        positions = torch.arange(length)
        distance = positions[-queries:, None] - positions
        near = distance < (self.sliding_window if self.sliding_window > 0 else length)
        visible = near & (distance >= 0)
        for first, last in images:
            inside = (first <= positions) & (positions <= last)
            together = inside[-queries:, None] & inside
            visible |= together & near if layer.mm_prefix_clamp_sliding_window else together
        return visible

    def _attend(
        self, query: torch.Tensor, context: torch.Tensor, visible: torch.Tensor
    ) -> torch.Tensor:
        keys, values = context.transpose(0, 1).chunk(2, dim=-1)
        queries = query.float().transpose(0, 1)
        if self.sinks is None and not self.logits_soft_cap:
            # This never holds all the scores at once.
            result = scaled_dot_product_attention(
                queries[None], keys[None], values[None], visible, scale=self.scale, enable_gqa=True
            )
            return result[0].transpose(0, 1)
        heads = []
        for head, rows in enumerate(queries):
            shared = head // self.num_queries_per_kv
            heads.append(self._weights(head, rows @ keys[shared].T, visible) @ values[shared])
        return torch.stack(heads, dim=1)

    def _weights(self, head: int, products: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        scores = products * self.scale
        if cap := self.logits_soft_cap:
            scores = cap * (scores / cap).tanh()
        scores = scores.masked_fill(~visible, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:  # A sink takes a share of the softmax, and has no value.
            total = total.logaddexp(self.sinks[head].float())
        return torch.exp(scores - total)

    def _scales(self, layer: Any) -> torch.Tensor:
        """Expands the layer's scales, or each head's, to the shape of a cache entry."""
        shape = (self.num_kv_heads, self.head_size)
        sides = [scale.reshape(-1, 1).expand(shape) for scale in (layer._k_scale, layer._v_scale)]
        return torch.cat(sides, dim=-1)
