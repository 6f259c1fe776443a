"""Lays out the checkpoint that a plan gives: its files, and each tensor's name, type and shape."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Final

import torch

from quantcal_worker.common.packing import pack
from quantcal_worker.model.config import CARD, CONFIG
from quantcal_worker.model.names import layer_of, natural_order, whole_module
from quantcal_worker.model.source import INDEX, SourceModel
from quantcal_worker.model.tied_head import HEAD
from quantcal_worker.model.weights import WeightReader
from quantcal_worker.quantization.activation_scales import kv_scale
from quantcal_worker.quantization.formats import FORMATS
from quantcal_worker.quantization.formats.base import Document, Format, Linear
from quantcal_worker.quantization.plan import FusedModule, QuantizationPlan, SmoothingMapping
from quantcal_worker.statistics.ranges import Ranges
from quantcal_worker.storage.tensor_stream import TensorMeta

SHARD_BYTES: Final = 2**31
"""A shard holds about this much of the source. It bounds the work that a lost pod takes along."""

SOURCE_CARD: Final = "README.source.md"
PUBLISHED_LAST: Final = (CARD, CONFIG)
"""These are written once the checkpoint has passed, and no engine is given the stored ones."""


@dataclass(frozen=True)
class LayerPlan:
    """A layer, or one tensor outside the layers.

    It is never split over shards, so one process chooses all of its smoothing scales. Two might
    round differently, and then the two sides of a mapping would not cancel.
    """

    modules: list[FusedModule] = field(default_factory=list)
    unquantized: list[str] = field(default_factory=list)
    smoothing: list[SmoothingMapping] = field(default_factory=list)

    @property
    def tensors(self) -> list[str]:
        """The names of the source's tensors, with a bias for each module, which it may lack."""
        members = (member for module in self.modules for member in module.members)
        return [*self.unquantized, *(f"{m}.{part}" for m in members for part in ("weight", "bias"))]


@dataclass(frozen=True)
class Shard:
    file: str
    layers: list[LayerPlan]


@dataclass(frozen=True)
class Layout:
    plan: QuantizationPlan
    source: SourceModel
    side_files: Sequence[str]
    """The source's files that are copied unchanged."""

    @property
    def format(self) -> Format:
        return FORMATS[self.plan.format]

    @cached_property
    def weights(self) -> WeightReader:
        reader = WeightReader.of(self.source)
        batches = (chain.from_iterable(shard.values()) for shard in _tensors_by_shard(reader))
        return reader.in_batches(self.source.origin, batches)

    @cached_property
    def shards(self) -> list[Shard]:
        layers = defaultdict[str, LayerPlan](LayerPlan)
        for module in self.plan.modules.values():
            layers[layer_of(module.name)].modules.append(module)
        for mapping in self.plan.smoothing:
            layers[layer_of(mapping.smooth_layer)].smoothing.append(mapping)
        members = self.plan.members_of(self.plan.modules)
        quantized = {f"{member}.{part}" for member in members for part in ("weight", "bias")}
        shards = _tensors_by_shard(self.weights)
        for key, names in chain.from_iterable(shard.items() for shard in shards):
            layers[key].unquantized.extend(name for name in names if name not in quantized)
        return [
            Shard(f"model-{n:05}-of-{len(shards):05}.safetensors", [layers[key] for key in shard])
            for n, shard in enumerate(shards, 1)
        ]

    @property
    def files(self) -> list[str]:
        weights = [shard.file for shard in self.shards]
        if self.plan.kv_scales:
            weights.append(self.format.KV_FILE)
        return list(dict.fromkeys([CONFIG, INDEX, *self.documents, *weights, *self.copies, CARD]))

    @property
    def copies(self) -> dict[str, str]:
        """The source's name for each side file. Its card makes way for the checkpoint's own."""
        copies = {name: name for name in self.side_files if name != CARD}
        return copies | ({SOURCE_CARD: CARD} if CARD in self.side_files else {})

    @cached_property
    def config(self) -> Document:
        return self.source.config.unquantized().document | self.format.config(self.plan)

    @cached_property
    def documents(self) -> dict[str, Document]:
        """The format's JSON files, other than the config and the index."""
        owners = ((name, of) for shard in self.shards for name, _, of in self._declared(shard))
        return self.format.documents(self.plan, owners)

    @cached_property
    def size_bytes(self) -> int:
        return sum(meta.size for shard in self.shards for meta in self.tensors(shard).values())

    @cached_property
    def module_bytes(self) -> dict[str, int]:
        """The size of each linear module that engines run whole, apart from its bias."""
        sizes = defaultdict[str, int](int)
        plain = {m: name for name, members in self.plan.ignored.items() for m in members}
        for name, meta, module in chain.from_iterable(map(self._declared, self.shards)):
            member, _, suffix = name.rpartition(".")
            if suffix != "bias" and (owner := module.name if module else plain.get(member)):
                sizes[whole_module(owner)] += meta.size
        return dict(sizes)

    @cached_property
    def module_weights(self) -> dict[str, int]:
        """The number of weights in each of those modules that a scheme could take."""
        family, counts = self.source.config.family, defaultdict[str, int](int)
        linears = {
            name: own for name, own in self.plan.ignored.items() if family.is_quantizable(name)
        }
        linears |= {name: module.members for name, module in self.plan.modules.items()}
        for name, members in linears.items():
            shapes = (self.weights.tensors[f"{member}.weight"].shape for member in members)
            counts[whole_module(name)] += sum(map(math.prod, shapes))
        return dict(counts)

    @property
    def bits_per_weight(self) -> float:
        sizes = (self.module_bytes[name] for name in self.module_weights)
        return 8 * sum(sizes) / sum(self.module_weights.values())

    def tensors(self, shard: Shard) -> dict[str, TensorMeta]:
        """Returns the shard's tensors in the order in which they are written."""
        return {name: meta for name, meta, _ in self._declared(shard)}

    def linear(self, module: FusedModule, member: str) -> Linear:
        weights, bias = self.weights, f"{member}.bias"
        rows, columns = weights.tensors[f"{member}.weight"].shape
        bias_dtype = weights.dtype_of(bias) if bias in weights.tensors else None
        return Linear(module.scheme, rows, columns, bias_dtype, weights.model_dtype)

    def kv_scales(self, ranges: Ranges) -> dict[str, torch.Tensor]:
        """Returns the KV scales as they are written, in the plan's order."""
        scales = {}
        for name, (attention, side) in self.kv_scale_names.items():
            is_per_head = self.plan.kv_cache[side] == "per-head"
            exact = kv_scale(ranges, attention, side, per_head=is_per_head)
            scales[name] = self.format.kv_scale(exact, self.weights.model_dtype)
        return scales

    @property
    def kv_scale_names(self) -> dict[str, tuple[str, str]]:
        """The attention block and the side of each KV scale, by the name of its tensor."""
        config, names = self.source.config, {}
        literal = () if config.family.draft_renames_kv_scales else config.draft_prefixes()
        for attention, side in self.plan.kv_scales:
            holder = f"{attention}.attn" if attention.startswith(literal) else attention
            names[self.format.KV_TENSOR.format(attention=holder, side=side)] = attention, side
        return names

    def _declared(self, shard: Shard) -> Iterator[tuple[str, TensorMeta, FusedModule | None]]:
        for layer in shard.layers:
            for name in layer.unquantized:
                shape = self.weights.tensors[name].shape
                yield name, TensorMeta(self.weights.dtype_of(name), shape), None
            for module in layer.modules:
                for member in module.members:
                    for suffix, spec in self.format.tensors(self.linear(module, member)).items():
                        yield f"{member}.{suffix}", TensorMeta(spec.dtype, spec.shape), module


def _tensors_by_shard(weights: WeightReader) -> list[dict[str, list[str]]]:
    """Returns the source's tensors of each shard, by layer. No scheme changes them."""
    layers = defaultdict[str, list[str]](list)
    for name in sorted(weights.tensors, key=natural_order):
        layers[layer_of(name) or name].append(name)
    sizes = {key: sum(weights.tensors[n].size for n in names) for key, names in layers.items()}
    shards = pack_into_shards(sizes, weights.tied_head_bytes)
    return [{key: layers[key] for key in shard} for shard in shards]


def pack_into_shards(sizes: dict[str, int], tied_head_bytes: int) -> list[list[str]]:
    """A tied head that is left out still counts, since stored locks list the shards by name."""
    if not tied_head_bytes:
        return list(pack(sizes, sizes.__getitem__, SHARD_BYTES))
    packs = pack_into_shards({HEAD: tied_head_bytes} | sizes, 0)
    packs[0] = packs[0][1:] or [packs[1].pop(0)]
    return [keys for keys in packs if keys]
