"""Carries the rows through the model's layers, of which one is on the device at a time."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Final

import numpy as np
import torch
from numpy.typing import NDArray

from quantcal_worker.common.lookahead import map_ahead
from quantcal_worker.model.names import split_model_layer
from quantcal_worker.quantization.finite import check_source
from quantcal_worker.quantization.layout import LayerPlan, Layout
from quantcal_worker.quantization.scaling import Rounded
from quantcal_worker.refinement.decoder import Decoder
from quantcal_worker.refinement.hidden_states import Batch
from quantcal_worker.refinement.layer import InputRule, LayerRefiner
from quantcal_worker.refinement.passes import Passes

Fold = Callable[[str, torch.Tensor], torch.Tensor]
"""Folds a layer's smoothing scales into one of its tensors."""

_READERS: Final = 4
_BYTES_AHEAD: Final = 2**29
"""So much of the coming layers is read into the host's memory while the device works."""
_IN_FLOAT32: Final = ("e_score_correction_bias", "expert_bias")
"""A router adds these to scores that are close together."""


class Refiner:
    """Takes `layers` in order. Those outside the decoder, such as MTP's, are passed over."""

    def __init__(
        self,
        layout: Layout,
        layers: Iterable[LayerPlan],
        rows: Sequence[NDArray[np.int32]],
        device: torch.device,
    ) -> None:
        self._layout, self._device = layout, device
        has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
        self._dtype = torch.bfloat16 if has_bfloat16 else torch.float32
        self._decoder = Decoder(layout)
        weights = layout.weights
        with torch.no_grad():
            self._exact = self._decoder.embed(
                rows, lambda name: self._on_device(name, weights.load(name))
            )
        self._coming = map_ahead(
            lambda name: (name, weights.load(name)),
            (name for layer in layers for name in self._names_in(layer)),
            threads=_READERS,
            most=_BYTES_AHEAD,
            size=weights.loaded_bytes,
        )
        self._drifted: list[Batch] = []

    def restart(self) -> None:
        """Starts a segment from the source's hidden states, as if no layer were quantized yet."""
        self._drifted = []

    @torch.no_grad()
    def skip(self, layer: LayerPlan, fold: Fold) -> None:
        if (number := self._number_of(layer)) is not None:
            source = self._decoder.layer(number, self._tensors_of(layer, fold).__getitem__)
            passes = Passes(source, number, self._exact)
            passes.run_experts()
            for batch, output in zip(self._exact, passes.outputs(), strict=True):
                batch.hidden = output

    @torch.no_grad()
    def refine(self, layer: LayerPlan, fold: Fold, input_rule: InputRule) -> dict[str, Rounded]:
        """Returns the result for each member of the layer's fused modules."""
        if (number := self._number_of(layer)) is None:
            return {}
        load = self._tensors_of(layer, fold).__getitem__
        self._drifted = self._drifted or [batch.fork() for batch in self._exact]
        return LayerRefiner(
            self._decoder, number, load, self._layout, input_rule, self._exact, self._drifted
        ).refine(layer.modules)

    def _number_of(self, layer: LayerPlan) -> int | None:
        found = split_model_layer(layer.tensors[0])
        return found[0] if found and found[0] < self._decoder.layers else None

    def _names_in(self, layer: LayerPlan) -> list[str]:
        if self._number_of(layer) is None:
            return []
        return [name for name in layer.tensors if name in self._layout.weights.tensors]

    def _tensors_of(self, layer: LayerPlan, fold: Fold) -> dict[str, torch.Tensor]:
        own = islice(self._coming, len(self._names_in(layer)))
        return {name: self._on_device(name, values, fold) for name, values in own}

    def _on_device(
        self, name: str, values: torch.Tensor, fold: Fold = lambda _, same: same
    ) -> torch.Tensor:
        values = check_source(name, fold(name, values.to(self._device)))
        keeps_its_type = not values.is_floating_point() or name.endswith(_IN_FLOAT32)
        return values if keeps_its_type else values.to(self._dtype)
