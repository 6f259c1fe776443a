"""The quantization plan: the scheme and the algorithm of every linear module.

`prepare` stores it, and every later stage reads it. Nothing derives it a second time.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pydantic import Field

from quantcal_api.base import ApiModel
from quantcal_api.schemes import FormatName, QuantDType, QuantizationScheme, SchemeName
from quantcal_worker.model.names import cache_site, natural_order, site_of

Members = tuple[str, ...]
ScaleObserver = Literal["minmax", "mse"]
"""A weight's scales either just fit its largest values, or give the least weighted error."""
KvStrategy = Literal["per-tensor", "per-head", "dynamic"]

FP8_CAPABILITY = 89
"""The first compute capability with FP8 arithmetic."""


@dataclass(frozen=True)
class FusedModule:
    """Linear modules that vLLM runs as one, and that therefore share their input and its scale."""

    name: str
    members: Members
    scheme: QuantizationScheme
    observer: ScaleObserver
    algorithm: str
    """A key of `algorithms.ALGORITHMS`."""
    preset: SchemeName
    """The name by which the spec knows the scheme."""


class ConfigGroup(ApiModel):
    """The fused modules that are quantized alike. A large model has tens of thousands in one."""

    scheme: QuantizationScheme
    observer: ScaleObserver
    algorithm: str
    preset: SchemeName
    targets: dict[str, Members]


class SmoothingMapping(ApiModel):
    """One module's outputs are divided by the smoothing scales, and its readers make up for it."""

    smooth_layer: str
    """A norm, or an up projection."""
    balance_layers: tuple[str, ...]
    """The fused modules that read its outputs."""
    routers: tuple[str, ...] = ()
    """The routers and other gates that read them too, and stay unquantized."""
    offset: int = 0
    """The norm multiplies by its weight plus this."""
    power: int = 1
    """The readers' input follows the up projection's outputs to this power."""


class QuantizationPlan(ApiModel):
    format: FormatName
    groups: list[ConfigGroup]
    algorithm_versions: dict[str, int]
    ignored: dict[str, Members]
    """The linear modules that keep their weights, by fused name."""
    ignore_list: list[str]
    """Those modules under every name that a loader may look for."""
    searched: list[str] = Field(default_factory=list)
    """The modules, as engines run them whole, whose scheme a search chooses. MTP's are not."""
    aliases: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """What vLLM calls a quantized module or a layer's experts, if that is not the stored name."""
    kept_experts: list[str] = Field(default_factory=list)
    """Each `L.mlp.experts` whose tensors are copied, and not read as linear weights."""
    has_mxfp4_experts: bool = False
    """Whether those experts are in MXFP4."""
    smoothing: list[SmoothingMapping]
    techniques: list[str]
    """Those of `smoothing`, `clipping` and `errorFeedback` that apply. All need channel stats."""
    uncalibrated: tuple[str, ...]
    """The prefixes of the modules that calibration does not run."""
    kv_cache: dict[str, KvStrategy]
    """By side, k or v. It is empty if the cache is not quantized."""
    kv_scales: list[tuple[str, str]]
    """The attention block and the side of each stored KV scale."""
    tp_obstacles: dict[int, str | None]
    """For each TP size that suits the source, why it cannot serve the checkpoint, if it cannot."""
    warnings: list[str] = Field(default_factory=list)
    """What the job's author may not expect, such as a skipped algorithm."""
    remarks: list[str] = Field(default_factory=list)
    """Notes on expected behaviour, such as routers that stay in 16 bits."""

    @cached_property
    def modules(self) -> dict[str, FusedModule]:
        """The quantized modules by fused name, in the model's order."""
        modules = [
            FusedModule(name, members, group.scheme, group.observer, group.algorithm, group.preset)
            for group in self.groups
            for name, members in group.targets.items()
        ]
        modules.sort(key=lambda module: natural_order(module.members[0]))
        return {module.name: module for module in modules}

    @property
    def calibrated_modules(self) -> list[FusedModule]:
        return [m for m in self.modules.values() if not m.name.startswith(self.uncalibrated)]

    @property
    def notes(self) -> list[str]:
        return [*self.warnings, *self.remarks]

    @property
    def tensor_parallel_sizes(self) -> list[int]:
        return [size for size, obstacle in self.tp_obstacles.items() if obstacle is None]

    @property
    def min_capability(self) -> int | None:
        """Without FP8 arithmetic vLLM would load the weights, and leave the inputs in 16 bits."""
        inputs = (group.scheme.input_activations for group in self.groups)
        # vLLM's emulation of NVFP4 computes the groups' scales in FP8. MX needs no such kernel.
        kinds = {each.scale_dtype or each.dtype for each in inputs if each}
        has_fp8 = bool(kinds & {QuantDType.FP8, "float8_e4m3fn"})
        return FP8_CAPABILITY if has_fp8 else None

    @property
    def needed_sites(self) -> list[str]:
        """The sites whose ranges the checkpoint's static scales come from."""
        static = (module.name for module in self.modules.values() if module.scheme.static_input)
        caches = [cache_site(attention, side) for attention, side in self.kv_scales]
        return [*dict.fromkeys(map(site_of, static)), *caches]

    def quantizes(self, prefixes: tuple[str, ...]) -> bool:
        return any(name.startswith(prefixes) for name in self.modules)

    def members_of(self, fused_names: Iterable[str]) -> list[str]:
        return [member for name in fused_names for member in self.modules[name].members]


def config_groups(modules: Iterable[FusedModule]) -> list[ConfigGroup]:
    targets = defaultdict[tuple[QuantizationScheme, ScaleObserver, str, str], dict[str, Members]](
        dict
    )
    for each in modules:
        targets[each.scheme, each.observer, each.algorithm, each.preset][each.name] = each.members
    return [
        ConfigGroup(
            scheme=scheme, observer=observer, algorithm=algorithm, preset=preset, targets=own
        )
        for (scheme, observer, algorithm, preset), own in targets.items()
    ]
