"""Writes a blueprint's files. Any number of writers may share the work."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch

from quantcal_api.outcome import Cause
from quantcal_worker.checkpoint import fp8_static
from quantcal_worker.checkpoint.blueprint import KV_SCALES, Blueprint
from quantcal_worker.checkpoint.layout import Shard
from quantcal_worker.checkpoint.scales import Scales
from quantcal_worker.errors import StageError
from quantcal_worker.output.destination import Claim, Destination
from quantcal_worker.source.model import CONFIG, INDEX, SourceModel
from quantcal_worker.source.tensors import StoredTensor, read_header
from quantcal_worker.storage import cache_root

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


@dataclass(frozen=True)
class Writer:
    blueprint: Blueprint
    source: SourceModel
    scales: Scales
    destination: Destination
    claim: Claim

    def write_shard(self, shard: Shard) -> None:
        tensors = {name: self._load(name) for name in shard.copied}
        for group in shard.groups:
            weights = {member: self._load(f"{member}.weight") for member in group.members}
            tensors |= fp8_static.quantize_group(weights, self.scales.of_input(group.name))
        self._save(shard.file, tensors)

    def publish(self) -> None:
        """Once every shard is there. config.json comes last, since it makes the folder loadable."""
        if self.blueprint.caches:
            half = any(tensor.dtype == "F16" for tensor in self.blueprint.layout.tensors.values())
            dtype = torch.float16 if half else torch.bfloat16
            scales = {
                f"{attention}.{side}_scale": self.scales.of_cache(attention, side, dtype)
                for attention, side in self.blueprint.caches
            }
            self._save(KV_SCALES, scales)
        written = self._read_back()
        self._account_for(written)
        for name in self.blueprint.side_files:
            self._write(name, self.source.read(name))
        index = {
            "metadata": {"total_size": sum(tensor.size for tensor in written.values())},
            "weight_map": {name: written[name].file for name in sorted(written)},
        }
        for name, document in ((INDEX, index), (CONFIG, self.blueprint.config)):
            self._write(name, f"{json.dumps(document, indent=2)}\n".encode())

    def _load(self, name: str) -> torch.Tensor:
        stored = self.blueprint.layout.tensors[name]
        if not stored.size:
            return torch.empty(stored.shape, dtype=_DTYPES[stored.dtype])
        content = self.source.origin.read(stored.file, stored.start, stored.end)
        return torch.frombuffer(content, dtype=_DTYPES[stored.dtype]).reshape(stored.shape)

    def _save(self, file: str, tensors: dict[str, torch.Tensor]) -> None:
        cache_root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_root()) as staging:
            safetensors.torch.save_file(tensors, Path(staging, file), {"format": "pt"})
            self._write(file, Path(staging, file))

    def _write(self, file: str, content: bytes | Path) -> None:
        self.destination.check_held(self.claim)
        self.destination.folder.write(file, content)

    def _read_back(self) -> dict[str, StoredTensor]:
        folder = self.destination.folder
        present = folder.files()
        tensors: dict[str, StoredTensor] = {}
        for file in self.blueprint.weight_files:
            try:
                tensors |= read_header(folder.read_range, file, present[file].size)
            except ValueError as error:
                raise StageError(
                    Cause.COUNT_MISMATCH, f"{folder.uri}/{file} {error}: delete it and run again"
                ) from error
        return tensors

    def _account_for(self, written: dict[str, StoredTensor]) -> None:
        """Loaders cast a weight of the wrong type and make up a missing scale, both in silence."""
        quantized = {member for group in self.blueprint.layout.groups for member in group.members}
        for name, tensor in self.blueprint.layout.tensors.items():
            is_quantized = name.endswith(".weight") and name.removesuffix(".weight") in quantized
            expected = ("F8_E4M3" if is_quantized else tensor.dtype, tensor.shape)
            if name not in written or (written[name].dtype, written[name].shape) != expected:
                raise StageError(Cause.COUNT_MISMATCH, f"the checkpoint lacks {name} as {expected}")
        parts = {f"{module}.{part}" for module in quantized for part in fp8_static.TENSORS}
        if missing := parts - written.keys():
            raise StageError(Cause.COUNT_MISMATCH, f"the checkpoint lacks {min(missing)}")
