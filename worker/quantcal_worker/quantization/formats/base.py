"""The base class of checkpoint formats, with the defaults that most loaders share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from quantcal_api.schemes import QuantDType, QuantizationArgs, QuantizationScheme
from quantcal_worker.common import fp4
from quantcal_worker.model.families.base import Family
from quantcal_worker.quantization.plan import FusedModule, QuantizationPlan
from quantcal_worker.quantization.scaling import TORCH_DTYPES, round_up, scale_shape

Document = dict[str, Any]
TensorOwners = Iterable[tuple[str, FusedModule | None]]
"""Every tensor's name, with its module if that is quantized."""


@dataclass(frozen=True)
class Linear:
    """A linear module that is to be quantized, as the source's header describes it."""

    scheme: QuantizationScheme
    rows: int
    columns: int
    bias_dtype: torch.dtype | None
    model_dtype: torch.dtype


@dataclass(frozen=True)
class Quantized:
    """A quantized module's values. The scales are float32, and exact in `Format.scale_dtype`."""

    weight: torch.Tensor
    """Each element holds one value."""
    weight_scale: torch.Tensor
    input_scale: torch.Tensor | None
    bias: torch.Tensor | None
    global_scale: float | None = None
    """With two levels of scales, the power of two that is a factor of each `weight_scale`."""


class TensorSpec(NamedTuple):
    """One stored tensor. Its type and shape come first, since a file begins with its header."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    make: Callable[[Quantized], torch.Tensor | None]


class InputScale(NamedTuple):
    """How a format stores a static input's scale."""

    name: str = "input_scale"
    is_reciprocal: bool = False


class Format(ABC):
    KV_FILE: ClassVar[str] = "model-kv-scales.safetensors"
    KV_TENSOR: ClassVar[str] = "{attention}.{side}_scale"
    NEEDS_EVERY_KV_SCALE: ClassVar[bool] = True
    """Whether an attention block that is not calibrated rules KV scales out."""
    ALSO_QUANTIZES: ClassVar[tuple[str, ...]] = ()
    """The ends of the names of modules that the loader cannot leave unquantized."""
    ROUNDS_TO_NEAREST: ClassVar[str | None] = None
    """Why the format takes no smoothing, clipping or error feedback, if it takes none."""
    HOLDS_MXFP4_EXPERTS: ClassVar[bool] = False
    LOADS_IN_FLOAT32: ClassVar[bool] = True
    SERVER: ClassVar[str] = "vllm serve {model} --tensor-parallel-size {size}"
    EXPERT_PARALLEL: ClassVar[str] = "--enable-expert-parallel"

    @abstractmethod
    def config(self, plan: QuantizationPlan) -> Document:
        """Returns what is added to config.json."""

    def documents(self, plan: QuantizationPlan, owners: TensorOwners) -> dict[str, Document]:
        """Returns further JSON files by name."""
        return {}

    def unsupported_reason(self, plan: QuantizationPlan, family: Family) -> str | None:
        """Says why the loader could not read this checkpoint, after the words "the X format"."""
        return None

    def why_draft_unloadable(self, family: Family) -> str | None:
        """Says why vLLM could serve the checkpoint only without its MTP layer."""
        return None

    def unknown_to_vllm(self, plan: QuantizationPlan) -> str | None:
        """Names what stock vLLM has no loader for."""
        return None

    def engine_arguments(self, plan: QuantizationPlan) -> Document:
        """Returns what a server must be told beyond config.json."""
        return {}

    def shard_multiples(self, module: FusedModule) -> tuple[int, int]:
        """Returns what a weight's rows and columns on one GPU must be multiples of."""
        weights = module.scheme.weights
        return weights.block_structure or (1, weights.group_size or 1)

    def scale_dtype(self, linear: Linear) -> torch.dtype:
        """Returns the type that the loader holds scales in. Weights are rounded against those."""
        return torch.float32

    def input_scale(self, args: QuantizationArgs) -> InputScale:
        return InputScale()

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        """Returns the tensors that are stored for a module, by the last part of their names."""
        weights, shape = linear.scheme.weights, (linear.rows, linear.columns)
        scales = (1,) if weights.strategy == "tensor" else scale_shape(weights, *shape)
        tensors = {
            "weight": TensorSpec(TORCH_DTYPES[weights.dtype], shape, lambda q: q.weight),
            "weight_scale": TensorSpec(torch.float32, scales, lambda q: q.weight_scale),
        }
        if weights.dtype is QuantDType.FP4:
            halved = (linear.rows, linear.columns // 2)
            tensors["weight"] = TensorSpec(torch.uint8, halved, lambda q: fp4.pack(q.weight))
        if weights.scale_dtype == "float8_e4m3fn":
            tensors["weight_scale"] = TensorSpec(
                torch.float8_e4m3fn, scales, lambda q: q.weight_scale / (q.global_scale or 1)
            )
        if weights.scale_dtype == "float8_e8m0fnu":
            tensors["weight_scale"] = TensorSpec(
                torch.uint8, scales, lambda q: fp4.to_e8m0(q.weight_scale)
            )
        if inputs := linear.scheme.static_input:
            name, is_reciprocal = self.input_scale(inputs)
            tensors[name] = TensorSpec(
                torch.float32, (1,), _input_divisor if is_reciprocal else lambda q: q.input_scale
            )
        if linear.bias_dtype:
            tensors["bias"] = TensorSpec(linear.bias_dtype, (linear.rows,), lambda q: q.bias)
        return tensors

    def read(self, scheme: QuantizationScheme, tensors: Mapping[str, torch.Tensor]) -> Quantized:
        """Reverses `tensors`, and returns the values that the loader's arithmetic would use."""
        weight, scale = tensors["weight"], tensors["weight_scale"].float()
        if scheme.weights.dtype is QuantDType.FP4:
            weight = fp4.unpack(weight)
        if scheme.weights.scale_dtype == "float8_e8m0fnu":
            scale = fp4.from_e8m0(scale)
        by_tile = scale.view(len(scale), -1)
        return Quantized(weight, by_tile, tensors.get("input_scale"), tensors.get("bias"))

    def kv_scale(self, exact: torch.Tensor, model_dtype: torch.dtype) -> torch.Tensor:
        """vLLM rounds a KV scale to the model's type. Rounded up here, it is served as written."""
        return round_up(exact, model_dtype)


def _input_divisor(values: Quantized) -> torch.Tensor:
    assert values.input_scale is not None
    return values.input_scale.reciprocal()
