"""What every format is given, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from quantcal_worker.checkpoint.methods import BLOCK, Method, Number
from quantcal_worker.checkpoint.numerics.scaling import round_up, scale_shape
from quantcal_worker.checkpoint.selection import Selection

KvForm = Literal["per-tensor", "per-head", "dynamic"]
Document = dict[str, Any]


@dataclass(frozen=True)
class Linear:
    """A module to be quantized, as its header describes it."""

    method: Method
    rows: int
    columns: int
    bias_dtype: torch.dtype | None
    model_dtype: torch.dtype

    @property
    def scale_shape(self) -> tuple[int, int]:
        return scale_shape(self.method.weights, self.rows, self.columns)


@dataclass(frozen=True)
class Quantized:
    """Its values. The scales are float32, and exact in the format's `scale_dtype`."""

    weight: torch.Tensor
    """float8_e4m3fn, or int8 with one value in each."""
    weight_scale: torch.Tensor
    input_scale: torch.Tensor | None
    bias: torch.Tensor | None


class Part(NamedTuple):
    """One stored tensor. Its type and shape come first, since a file begins with its header."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    make: Callable[[Quantized], torch.Tensor | None]


@dataclass(frozen=True)
class Contents:
    """The checkpoint as a whole."""

    selection: Selection
    kv_cache: Mapping[str, KvForm]
    """By side, k or v. Empty if the cache is not quantized."""
    owners: Mapping[str, str | None]
    """Every tensor's name, with the fused name of its module if that is quantized."""


class Format(ABC):
    KV_FILE: ClassVar[str] = "model-kv-scales.safetensors"
    KV_TENSOR: ClassVar[str] = "{attention}.{side}_scale"
    FINEST_EXPERT_BLOCK: ClassVar[int] = BLOCK
    """A loader may cut experts' blocks finer, so that they can be split over more GPUs."""
    LOADS_IN_FLOAT32: ClassVar[bool] = True
    SERVER: ClassVar[str] = "vllm serve {model} --tensor-parallel-size {size}"

    @abstractmethod
    def settings(self, contents: Contents) -> Document:
        """What is added to config.json."""

    def documents(self, contents: Contents) -> dict[str, Document]:
        """Further JSON files."""
        return {}

    def objection(self, contents: Contents) -> str | None:
        """Why the loader could not read this checkpoint."""
        return None

    def unknown_to_vllm(self, kv_cache: Mapping[str, KvForm]) -> str | None:
        """What stock vLLM has no loader for."""
        return None

    def engine_arguments(self, kv_cache: Mapping[str, KvForm]) -> Document:
        """What a server must be told, beyond config.json."""
        return {}

    def scale_dtype(self, linear: Linear) -> torch.dtype:
        """What the loader holds a scale in. Weights are rounded against the scale as it is held."""
        return torch.float32

    def parts(self, linear: Linear) -> dict[str, Part]:
        """By the last part of their names. These are what most loaders share."""
        weights = linear.method.weights
        dtype = torch.float8_e4m3fn if weights.number is Number.FP8 else torch.int8
        scales = (1,) if weights.scaled_by == "tensor" else linear.scale_shape
        parts = {
            "weight": Part(dtype, (linear.rows, linear.columns), lambda q: q.weight),
            "weight_scale": Part(torch.float32, scales, lambda q: q.weight_scale),
        }
        if linear.method.is_static:
            parts["input_scale"] = Part(torch.float32, (1,), lambda q: q.input_scale)
        if linear.bias_dtype:
            parts["bias"] = Part(linear.bias_dtype, (linear.rows,), lambda q: q.bias)
        return parts

    def read(self, method: Method, parts: Mapping[str, torch.Tensor]) -> Quantized:
        """The reverse of `parts`, with the values that the loader's arithmetic would use."""
        scale = parts["weight_scale"].float()
        return Quantized(
            parts["weight"], scale.view(len(scale), -1), parts.get("input_scale"), parts.get("bias")
        )

    def kv_scale(self, exact: torch.Tensor, model_dtype: torch.dtype) -> torch.Tensor:
        """vLLM rounds it to the model's type. Rounded up here, it is served as it is written."""
        return round_up(exact, model_dtype)
