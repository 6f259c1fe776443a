"""Turns one layer's source tensors into stored ones, as tasks that can run side by side."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Final, NamedTuple

import torch

from quantcal_worker.checkpoint.compute_device import ComputeDevice
from quantcal_worker.checkpoint.smoothing_scales import smoothing_scales
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.packing import spans
from quantcal_worker.quantization import scaling
from quantcal_worker.quantization.activation_scales import static_amax
from quantcal_worker.quantization.algorithms import ALGORITHMS
from quantcal_worker.quantization.algorithms.base import WeightAlgorithm
from quantcal_worker.quantization.channel_stats import InputStats, LayerStats
from quantcal_worker.quantization.fake_quant import FakeQuant
from quantcal_worker.quantization.finite import check_result, check_source
from quantcal_worker.quantization.formats.base import Quantized
from quantcal_worker.quantization.layout import LayerPlan, Layout
from quantcal_worker.quantization.plan import FusedModule, Members
from quantcal_worker.quantization.scale_search import search_scales
from quantcal_worker.quantization.scaling import Rounded
from quantcal_worker.statistics.channel_file import ChannelFile
from quantcal_worker.statistics.ranges import Ranges
from quantcal_worker.storage.safetensors import StoredTensor
from quantcal_worker.storage.tensor_stream import NamedTensor

_BYTES_COPIED_AT_ONCE: Final = 2**25
_CHUNK_ROW_MULTIPLE: Final = 128
"""No scheme's block is higher than this, so none spans two chunks."""


class Task(NamedTuple):
    run: Callable[[], list[NamedTensor]]
    size: int
    """The bytes that it reads, or a quarter of those that it moves to a GPU, which has room."""


class _Fitted(NamedTuple):
    stats: InputStats | None
    """The statistics of a module's input, after smoothing."""
    algorithm: WeightAlgorithm


class LayerConverter:
    def __init__(
        self,
        layer: LayerPlan,
        layout: Layout,
        ranges: Ranges,
        channels: ChannelFile,
        compute: ComputeDevice,
        *,
        is_refined: bool,
    ) -> None:
        self._layer, self._layout, self._ranges, self._compute = layer, layout, ranges, compute
        self._weights, self._stats = layout.weights, LayerStats(channels)
        self.smoothing = smoothing_scales(
            layer, layout, self._stats, compute, is_refined=is_refined
        )
        self.refined: dict[str, Rounded] = {}
        """The members that refinement has rounded already."""
        self._fitted: dict[tuple[str, str], _Fitted] = {}
        self._locks = defaultdict[str, threading.Lock](threading.Lock)

    def tasks(self) -> Iterator[Task]:
        """Yields the tasks in the order of the layout's tensors."""
        tensors = self._weights.tensors
        for name in self._layer.unquantized:
            size = min(tensors[name].size, _BYTES_COPIED_AT_ONCE)
            for rows in _row_spans(tensors[name]):
                yield Task(partial(self._copy, name, rows), size)
        for module in self._layer.modules:
            size = sum(tensors[f"{member}.weight"].size for member in module.members)
            on_gpu = self._compute.device.type == "cuda"
            yield Task(partial(self._quantize, module), size // 4 if on_gpu else size)

    def input_rule(self, module: FusedModule) -> FakeQuant | None:
        if not (args := module.scheme.input_activations):
            return None
        scale = self._input_scale(module, torch.float32)
        return FakeQuant.of(args, [] if scale is None else scale.tolist())

    def _copy(self, name: str, rows: range | None) -> list[NamedTensor]:
        values = self.smoothing.folded(name, self._weights.load(name, rows))
        return [(name, check_result(name, values.to(self._weights.dtype_of(name))))]

    def _quantize(self, module: FusedModule) -> list[NamedTensor]:
        layout = self._layout
        scale_dtype = layout.format.scale_dtype(layout.linear(module, module.members[0]))
        input_scale = self._input_scale(module, scale_dtype)
        stored = []
        for member, rounded in zip(module.members, self._rounded(module, scale_dtype), strict=True):
            linear, bias = layout.linear(module, member), None
            if linear.bias_dtype:
                bias = self.smoothing.folded(f"{member}.bias", self._weights.load(f"{member}.bias"))
            scales = rounded.scales.cpu()
            quantized = Quantized(rounded.values, scales, input_scale, bias, rounded.global_scale)
            for suffix, spec in layout.format.tensors(linear).items():
                try:
                    values = spec.make(quantized)
                except StageError as error:
                    raise StageError(error.cause, f"{member}: {error}") from error
                assert values is not None
                name = f"{member}.{suffix}"
                stored.append((name, check_result(name, values.to(spec.dtype))))
        return stored

    def _rounded(self, module: FusedModule, scale_dtype: torch.dtype) -> Iterator[Rounded]:
        if module.members[0] in self.refined:
            yield from map(self.refined.pop, module.members)
            return
        fitted, weights = self._fit(module), self._load_on_device(module.members)
        amax = max(self._amax(member, weight) for member, weight in weights.items())
        allowed = scaling.WeightScales(module.scheme.weights, scale_dtype, amax)
        for member in module.members:
            yield self._round(module, member, weights.pop(member), fitted, allowed)

    def _fit(self, module: FusedModule) -> _Fitted:
        """The experts of a layer read one input, so the algorithm is fitted once for them."""
        stats = self._stats.of(module.name)
        name = stats.name if stats else module.name
        with self._locks[name]:
            if (key := (name, module.algorithm)) not in self._fitted:
                if stats and (scales := self.smoothing.inputs.get(module.members[0])) is not None:
                    stats = stats.smoothed(scales)
                algorithm = ALGORITHMS[module.algorithm].fit(stats, self._compute.device)
                self._fitted[key] = _Fitted(stats, algorithm)
            return self._fitted[key]

    def _input_scale(self, module: FusedModule, scale_dtype: torch.dtype) -> torch.Tensor | None:
        if not (args := module.scheme.static_input):
            return None
        scales = self.smoothing.inputs.get(module.members[0])
        if scales is not None and (stats := self._stats.of(module.name)):
            amax = float((stats.amax / scales).max())
        else:
            amax = static_amax(self._ranges, module.name, args)
        return scaling.input_scale(amax, args, scale_dtype)

    def _round(
        self,
        module: FusedModule,
        member: str,
        weight: torch.Tensor,
        fitted: _Fitted,
        allowed: scaling.WeightScales,
    ) -> Rounded:
        args, device = module.scheme.weights, self._compute.device
        hessian = None
        if module.observer == "mse" and fitted.stats:
            hessian = fitted.stats.hessian_for_scales(args).to(device)
        values = torch.empty_like(weight, dtype=scaling.TORCH_DTYPES[args.dtype])

        def round_chunk(chunk: torch.Tensor, rows: slice) -> torch.Tensor:
            if hessian is None:
                scales = allowed.minmax(chunk)
            else:
                scales = search_scales(chunk, allowed, hessian)
            expanded = scaling.expand(scales, args, *chunk.shape)
            rounded = fitted.algorithm.round(chunk, expanded, args.dtype)
            # The cast to an integer would hide a NaN that the algorithm has made.
            values[rows] = check_result(f"{member}.weight", rounded)
            return scales

        scales = self._map_chunks(round_chunk, member, weight)
        joined = scales[0] if args.strategy == "tensor" else torch.cat(scales)
        return Rounded(values, joined, allowed.global_scale)

    def _load_on_device(self, members: Members) -> dict[str, torch.Tensor]:
        reader, device = self._weights.keeping_last_read(), self._compute.device

        def load(name: str) -> torch.Tensor:
            if device.type == "cpu":
                return reader.load(name)
            pieces = _row_spans(reader.tensors[name])
            return torch.cat([reader.load(name, rows).to(device) for rows in pieces])

        return {member: load(f"{member}.weight") for member in members}

    def _amax(self, member: str, weight: torch.Tensor) -> float:
        peaks = self._map_chunks(lambda chunk, _: chunk.abs().max(), member, weight)
        return float(check_source(f"{member}.weight", torch.stack(peaks)).max())

    def _map_chunks(
        self, work: Callable[[torch.Tensor, slice], torch.Tensor], member: str, weight: torch.Tensor
    ) -> list[torch.Tensor]:
        """Calls `work` on each chunk of rows, in float32 and with the smoothing folded in."""

        def run(span: range) -> torch.Tensor:
            rows = slice(span.start, span.stop)
            return work(self.smoothing.folded(f"{member}.weight", weight[rows].float(), rows), rows)

        blocks = max(1, self._compute.chunk_weights // weight.shape[1] // _CHUNK_ROW_MULTIPLE)
        return list(self._compute.map(run, spans(len(weight), blocks * _CHUNK_ROW_MULTIPLE)))


def _row_spans(stored: StoredTensor) -> Iterable[range | None]:
    """Cuts a tensor into ranges of rows that are read at once. None stands for all of it."""
    if stored.size <= _BYTES_COPIED_AT_ONCE:
        return [None]
    return spans(stored.shape[0], max(1, _BYTES_COPIED_AT_ONCE * stored.shape[0] // stored.size))
