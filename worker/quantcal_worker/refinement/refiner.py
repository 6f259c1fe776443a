"""Carries the rows through the model's layers, of which one is on the device at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

import numpy as np
import torch
from numpy.typing import NDArray

from quantcal_worker.common.lookahead import map_ahead
from quantcal_worker.model.names import split_model_layer
from quantcal_worker.quantization.layout import LayerPlan, Layout
from quantcal_worker.quantization.scaling import Rounded
from quantcal_worker.refinement.decoder import Decoder
from quantcal_worker.refinement.hidden_states import Batch
from quantcal_worker.refinement.layer import InputRule, LayerRefiner

Fold = Callable[[str, torch.Tensor], torch.Tensor]
"""Folds a layer's smoothing scales into one of its tensors."""

_READERS: Final = 4
_SINK_SIZE: Final = 4
_SINK_IMPORTANCE: Final = 2
"""Both are multiples of the median token's."""
_IN_FLOAT32: Final = ("e_score_correction_bias", "expert_bias")
"""A router adds these to scores that are close together."""


class Refiner:
    """Takes every layer in order. Those outside the decoder, such as MTP's, are passed over."""

    def __init__(
        self,
        layout: Layout,
        rows: Sequence[NDArray[np.int32]],
        device: torch.device,
        *,
        corrects: bool,
    ) -> None:
        """With `corrects`, each module makes up for the errors of those before it."""
        self._layout, self._device, self._corrects = layout, device, corrects
        self._dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self._decoder = Decoder(layout)
        with torch.no_grad():
            self._exact = self._decoder.embed(rows, partial(self._load, lambda _, same: same))
        self._drifted: list[Batch] = []

    def restart(self) -> None:
        """Starts a segment from the source's hidden states, as if no layer were quantized yet."""
        self._drifted = []

    @torch.no_grad()
    def skip(self, layer: LayerPlan, fold: Fold) -> None:
        if (number := self._number_of(layer)) is not None:
            source = self._decoder.layer(number, self._tensors_of(layer, fold).__getitem__)
            for batch in self._exact:
                batch.hidden = batch.output(source, number)

    @torch.no_grad()
    def refine(self, layer: LayerPlan, fold: Fold, input_rule: InputRule) -> dict[str, Rounded]:
        """Returns the result for each member of the layer's fused modules."""
        if (number := self._number_of(layer)) is None:
            return {}
        load = self._tensors_of(layer, fold).__getitem__
        work = LayerRefiner(
            self._decoder, number, load, self._layout, input_rule, corrects=self._corrects
        )
        self._drifted = self._drifted or [batch.fork() for batch in self._exact]
        outputs = [batch.output(work.source, number) for batch in self._exact]
        importance = list(map(_importance, self._exact, outputs))
        work.refine(layer.modules, self._exact, self._drifted, importance)
        for exact, drifted, output in zip(self._exact, self._drifted, outputs, strict=True):
            exact.hidden = output
            drifted.hidden = drifted.output(work.quantized, number) if self._corrects else output
        return work.rounded

    def _number_of(self, layer: LayerPlan) -> int | None:
        found = split_model_layer(layer.tensors[0])
        return found[0] if found and found[0] < self._decoder.layers else None

    def _tensors_of(self, layer: LayerPlan, fold: Fold) -> dict[str, torch.Tensor]:
        names = [name for name in layer.tensors if name in self._layout.weights.tensors]
        loaded = map_ahead(partial(self._load, fold), names, threads=_READERS, most=_READERS)
        return dict(zip(names, loaded, strict=True))

    def _load(self, fold: Fold, name: str) -> torch.Tensor:
        values = fold(name, self._layout.weights.load(name).to(self._device))
        is_cast = values.is_floating_point() and not name.endswith(_IN_FLOAT32)
        return values.to(self._dtype) if is_cast else values


def _importance(batch: Batch, output: torch.Tensor) -> torch.Tensor:
    """The next norm divides a token's error by the size of the layer's output.

    An attention sink is far larger than other tokens, but they all attend to it, so it counts more.
    """
    sizes = output.flatten(0, -2).float().square().mean(1).sqrt()
    typical = sizes[batch.is_real].median()
    sizes = torch.where(sizes > _SINK_SIZE * typical, typical / _SINK_IMPORTANCE, sizes)
    return torch.where(batch.is_real & (sizes > 0), 1 / sizes, 0)
