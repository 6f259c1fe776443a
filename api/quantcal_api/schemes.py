"""The quantization schemes as data, in the terms of compressed-tensors.

`PRESETS` is the one table of them. The CRD, the manual and the worker all read it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Final, Literal, NamedTuple

from quantcal_api.base import ApiModel

FormatName = Literal[
    "compressed-tensors", "fp8", "modelopt", "angelslim", "ascend", "sglang", "slimquant"
]
FORMATS_WITH_KV_SCALES: Final = ("compressed-tensors", "fp8", "modelopt", "angelslim")
FORMATS_WITH_SEVERAL_SCHEMES: Final[tuple[FormatName, ...]] = ("compressed-tensors", "modelopt")

ModuleKind = Literal["attention", "experts", "other"]
"""The part of a layer that a linear module is in. Shared experts count as other."""


class QuantDType(StrEnum):
    """The type of a stored value. That value times its scale is the real one."""

    FP8 = "fp8"
    FP4 = "fp4"
    INT8 = "int8"
    INT4 = "int4"

    @property
    def num_bits(self) -> int:
        return int(self[-1])

    @property
    def is_float(self) -> bool:
        return self in _FLOAT_MAX

    @property
    def max(self) -> float:
        return _FLOAT_MAX.get(self, 2.0 ** (self.num_bits - 1) - 1)

    @property
    def min(self) -> float:
        return -self.max if self.is_float else -self.max - 1


_FLOAT_MAX: Final = {QuantDType.FP8: 448.0, QuantDType.FP4: 6.0}


class QuantizationArgs(ApiModel):
    """How one tensor is quantized: a module's weight, or its input."""

    dtype: QuantDType
    strategy: Literal["tensor", "channel", "token", "group", "tensor_group", "block"]
    """The values that share a scale. A tensor's scale is shared with the modules that it is fused
    with. `tensor_group` has two levels: a scale for each group, and one for the tensor."""
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    scale_dtype: Literal["float8_e4m3fn", "float8_e8m0fnu"] | None = None
    """The type of the groups' scales, if they are quantized themselves."""
    dynamic: bool | Literal["local", "optional"] = False
    """Whether the engine computes the scales as it runs. With `local` it computes only those of
    the groups. With `optional` a static scale is stored, which the engine may leave unused."""


class QuantizationScheme(ApiModel):
    weights: QuantizationArgs
    input_activations: QuantizationArgs | None = None

    @property
    def static_input(self) -> QuantizationArgs | None:
        """The input's arguments, if the checkpoint stores a calibrated scale for it."""
        inputs = self.input_activations
        return inputs if inputs and inputs.dynamic is not True else None


class Limits(NamedTuple):
    """The default limits of the gate. docs/performance.md says how they were chosen."""

    max_kl: float
    max_perplexity_increase: float


@dataclass(frozen=True)
class Preset:
    """Everything that a value of `quantization.scheme` stands for."""

    scheme: QuantizationScheme
    formats: tuple[FormatName, ...]
    limits: Limits
    group_sizes: tuple[int, ...] = ()
    """The values that `quantization.groupSize` may take, widest first."""
    variants: Mapping[tuple[FormatName | None, ModuleKind | None], QuantizationScheme] = field(
        default_factory=dict
    )
    """The schemes that loaders need instead. None stands for any format, or any kind."""
    larger: tuple[str, ...] = ()
    """The default of `search.candidates` is the first of these that the format can mix in."""

    def scheme_for(self, format_: FormatName, kind: ModuleKind) -> QuantizationScheme:
        keys = ((format_, kind), (format_, None), (None, kind))
        return next((self.variants[key] for key in keys if key in self.variants), self.scheme)

    @property
    def has_fp8_weights(self) -> bool:
        """Their error is in proportion to the value, so they gain little from any statistics."""
        return self.scheme.weights.dtype is QuantDType.FP8

    @property
    def needs_ranges(self) -> bool:
        """Whether a checkpoint may hold static input scales, which only a calibration gives."""
        return any(scheme.static_input for scheme in (self.scheme, *self.variants.values()))

    @property
    def grouped_formats(self) -> list[FormatName]:
        """The formats in which `quantization.groupSize` applies."""
        return [f for f in self.formats if self.scheme_for(f, "other").weights.strategy == "group"]


def _scheme(weights: QuantizationArgs, inputs: QuantizationArgs | None) -> QuantizationScheme:
    return QuantizationScheme(weights=weights, input_activations=inputs)


_FP8_TENSOR: Final = QuantizationArgs(dtype=QuantDType.FP8, strategy="tensor")
_FP8_CHANNEL: Final = _FP8_TENSOR.replace(strategy="channel")
_FP8_BLOCK: Final = _FP8_TENSOR.replace(strategy="block", block_structure=(128, 128))
_FP8_TOKEN: Final = _FP8_TENSOR.replace(strategy="token", dynamic=True)
_INT8_TENSOR: Final = QuantizationArgs(dtype=QuantDType.INT8, strategy="tensor")
_INT8_CHANNEL: Final = _INT8_TENSOR.replace(strategy="channel")
_INT8_TOKEN: Final = _INT8_TENSOR.replace(strategy="token", dynamic=True)
_INT4_GROUP: Final = QuantizationArgs(dtype=QuantDType.INT4, strategy="group")
_NVFP4: Final = QuantizationArgs(
    dtype=QuantDType.FP4, strategy="tensor_group", group_size=16, scale_dtype="float8_e4m3fn"
)
_MXFP4: Final = QuantizationArgs(
    dtype=QuantDType.FP4, strategy="group", group_size=32, scale_dtype="float8_e8m0fnu"
)
_MXFP8: Final = _MXFP4.replace(dtype=QuantDType.FP8)
_INT8_DYNAMIC: Final = _scheme(_INT8_CHANNEL, _INT8_TOKEN)

_EIGHT_BITS: Final = Limits(max_kl=0.15, max_perplexity_increase=0.15)
_FOUR_BITS: Final = Limits(max_kl=0.35, max_perplexity_increase=0.2)

PRESETS: Final[dict[str, Preset]] = {
    "fp8-static": Preset(
        _scheme(_FP8_TENSOR, _FP8_TENSOR),
        ("compressed-tensors", "fp8", "modelopt", "angelslim"),
        _EIGHT_BITS,
    ),
    "fp8-dynamic": Preset(
        _scheme(_FP8_CHANNEL, _FP8_TOKEN),
        ("compressed-tensors", "fp8"),
        _EIGHT_BITS,
        variants={("fp8", None): _scheme(_FP8_TENSOR, _FP8_TOKEN)},
    ),
    "fp8-block": Preset(
        _scheme(_FP8_BLOCK, _FP8_TOKEN.replace(strategy="group", group_size=128)),
        ("compressed-tensors", "fp8"),
        _EIGHT_BITS,
    ),
    "int8-static": Preset(
        _scheme(_INT8_CHANNEL, _INT8_TENSOR),
        ("compressed-tensors", "ascend"),
        _EIGHT_BITS,
        variants={(None, "experts"): _INT8_DYNAMIC},
    ),
    "int8-dynamic": Preset(_INT8_DYNAMIC, ("compressed-tensors", "sglang", "ascend"), _EIGHT_BITS),
    "int8-pdmix": Preset(
        _INT8_DYNAMIC,
        ("ascend",),
        _EIGHT_BITS,
        variants={
            (None, "attention"): _scheme(_INT8_CHANNEL, _INT8_TENSOR.replace(dynamic="optional"))
        },
    ),
    "w8a16": Preset(
        _scheme(_INT8_TENSOR.replace(strategy="group"), None),
        ("compressed-tensors",),
        _EIGHT_BITS,
        group_sizes=(128, 64, 32),
    ),
    "w4a8": Preset(
        _scheme(_INT4_GROUP, _FP8_TOKEN),
        ("compressed-tensors", "slimquant"),
        _FOUR_BITS,
        group_sizes=(128,),
        variants={
            ("slimquant", "experts"): _scheme(_INT4_GROUP.replace(strategy="channel"), _INT8_TOKEN),
            ("slimquant", None): _INT8_DYNAMIC,
        },
    ),
    "w4a16": Preset(
        _scheme(_INT4_GROUP, None),
        ("compressed-tensors",),
        _FOUR_BITS,
        group_sizes=(128, 64, 32),
        larger=("w8a16",),
    ),
    "nvfp4": Preset(
        _scheme(_NVFP4, _NVFP4.replace(dynamic="local")),
        ("compressed-tensors", "modelopt"),
        _FOUR_BITS,
        larger=("fp8-dynamic", "fp8-static"),
    ),
    "nvfp4a16": Preset(
        _scheme(_NVFP4, None),
        ("compressed-tensors", "modelopt"),
        _FOUR_BITS,
        larger=("w8a16", "fp8-static"),
    ),
    "mxfp4": Preset(
        _scheme(_MXFP4, _MXFP4.replace(dynamic=True)),
        ("compressed-tensors",),
        Limits(max_kl=0.45, max_perplexity_increase=0.4),
        larger=("mxfp8",),
    ),
    "mxfp8": Preset(
        _scheme(_MXFP8, _MXFP8.replace(dynamic=True)), ("compressed-tensors",), _EIGHT_BITS
    ),
}

UNQUANTIZED: Final = "unquantized"
"""A module that takes this candidate of the search keeps the source's weights."""

if TYPE_CHECKING:
    SchemeName = str
    CandidateName = str
else:
    SchemeName = Literal[tuple(PRESETS)]
    CandidateName = Literal[(*PRESETS, UNQUANTIZED)]


def format_message(scheme: SchemeName) -> str:
    """Returns what the API server and the CLI both say of a format that cannot hold a scheme."""
    return f"the scheme {scheme} needs one of these formats: {', '.join(PRESETS[scheme].formats)}"


def schemes_in(format_: FormatName) -> list[SchemeName]:
    return [name for name, preset in PRESETS.items() if format_ in preset.formats]


def mixing_message(format_: FormatName) -> str:
    """Returns what they say of a scheme in `overrides` or `search` that a format cannot hold."""
    if format_ not in FORMATS_WITH_SEVERAL_SCHEMES:
        return f"several schemes need the format {' or '.join(FORMATS_WITH_SEVERAL_SCHEMES)}"
    return f"the format {format_} holds only these schemes: {', '.join(schemes_in(format_))}"


def group_size_message(scheme: SchemeName) -> str:
    """Returns what they say of a `groupSize` that a scheme does not take."""
    preset = PRESETS[scheme]
    if size := preset.scheme.weights.group_size:
        return f"the scheme {scheme} always has groups of {size}: remove groupSize"
    if not preset.group_sizes:
        return f"the scheme {scheme} has no groups: remove groupSize"
    sizes, formats = " or ".join(map(str, preset.group_sizes)), " or ".join(preset.grouped_formats)
    return f"the scheme {scheme} takes only a groupSize of {sizes}, and only in {formats}"
