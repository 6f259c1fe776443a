"""Computes a cheap digest of a model's config, shapes and sampled weights."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping

from quantcal_api.base import ApiModel
from quantcal_worker.common.digests import digest
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.names import without_numbers
from quantcal_worker.storage.backend import ReadRange, parallel_map
from quantcal_worker.storage.safetensors import StoredTensor

# Manifests hold the results, so other values would refuse every stored calibration.
_TENSORS_OF_A_KIND = 6
_BYTES_OF_A_TENSOR = 4096


class Signature(ApiModel):
    """Digests of a model's config, its tensors' shapes and a few samples of its weights."""

    architecture: str
    shapes: str
    weights: str

    def difference(self, other: "Signature") -> str | None:
        if self.architecture != other.architecture:
            return "the architecture differs"
        if self.shapes != other.shapes:
            return "the tensors' names or shapes differ"
        return "the weights differ" if self.weights != other.weights else None


def sign(config: ModelConfig, tensors: Mapping[str, StoredTensor], read: ReadRange) -> Signature:
    def sample(name: str) -> str:
        tensor = tensors[name]
        start = tensor.start + max(tensor.size - _BYTES_OF_A_TENSOR, 0) // 2
        end = min(start + _BYTES_OF_A_TENSOR, tensor.end)
        return hashlib.sha256(read(tensor.file, start, end)).hexdigest()

    samples = parallel_map(sample, _sampled(tensors))
    heads = config.stated("num_attention_heads", "n_head")
    kv_heads = config.stated("num_key_value_heads") or heads
    return Signature(
        architecture=digest(config.document.get("model_type"), heads, kv_heads),
        shapes=digest({name: tensor.shape for name, tensor in tensors.items()}),
        weights=digest(samples),
    )


def _sampled(tensors: Mapping[str, StoredTensor]) -> list[str]:
    """Picks some of each kind of matrix, first layer to last: a fine-tune may change one kind."""
    kinds = defaultdict(list)
    for name in sorted(tensors, key=lambda name: (_numbers(name), name)):
        if len(tensors[name].shape) > 1 and tensors[name].size:
            kinds[without_numbers(name)].append(name)
    steps = _TENSORS_OF_A_KIND - 1
    return sorted(
        {kind[(len(kind) - 1) * n // steps] for kind in kinds.values() for n in range(steps + 1)}
    )


def _numbers(name: str) -> list[int]:
    return [int(part) for part in name.split(".") if part.isdecimal()]
