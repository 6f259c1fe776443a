"""Each format tells one kind of loader what the checkpoint holds."""

from typing import Any, Protocol

from quantcal_worker.checkpoint.formats import compressed_tensors, fp8
from quantcal_worker.checkpoint.layout import Layout


class Format(Protocol):
    KV_GRANULARITIES: tuple[str, ...]

    def quantization_config(self, layout: Layout, kv_granularity: str) -> dict[str, Any]: ...


FORMATS: dict[str, Format] = {"compressed-tensors": compressed_tensors, "fp8": fp8}
