"""Measures the error of each attention and MLP block. It informs the report, and fails no job."""

from typing import TYPE_CHECKING, Final

import safetensors.torch

from quantcal_api.base import ApiModel
from quantcal_worker.dataset.sample import Sample
from quantcal_worker.model.names import is_attention, layer_of, natural_order
from quantcal_worker.verification.evaluations.base import Evaluation

if TYPE_CHECKING:
    from quantcal_worker.engine.eval_engine import EvalEngine

_SOURCE_FILE: Final = "blocks.safetensors"
_TOKENS: Final = 128
"""The row is short, because every block's output is stored for each token."""
_IMAGE_TOKENS: Final = 384
"""For that reason too, larger images are left out of the row."""


class BlockError(ApiModel):
    name: str
    """A layer's attention or MLP, such as model.layers.3.mlp."""
    share: float
    """The block's part of all blocks' errors. Each block is given the source's input to it."""


class ErrorsByBlock(ApiModel):
    errors: dict[str, float]

    @property
    def shares(self) -> list[BlockError]:
        """The blocks in the model's order, with attention first in each layer."""
        total = sum(self.errors.values()) or 1
        order = sorted(self.errors, key=lambda n: (natural_order(layer_of(n)), not is_attention(n)))
        return [BlockError(name=name, share=self.errors[name] / total) for name in order]


class BlockErrors(Evaluation[ErrorsByBlock]):
    RESULT = ErrorsByBlock
    key = "blocks"

    def missing_source_files(self) -> dict[str, int]:
        return dict.fromkeys(self.cache.missing_tensor_files([_SOURCE_FILE]), _TOKENS)

    def measure_source(self, engine: "EvalEngine", file: str) -> bytes:
        return engine.blocks(self._row())

    def measure_checkpoint(self, engine: "EvalEngine") -> ErrorsByBlock:
        content = engine.blocks(self._row(), self.cache.folder.read(_SOURCE_FILE))
        errors = safetensors.torch.load(content)
        return ErrorsByBlock(errors={name: float(error) for name, error in errors.items()})

    def _row(self) -> Sample:
        row = max(self.rows, key=lambda each: len(each) - each.image_tokens)
        with_images = row.cut(_TOKENS + row.image_tokens)
        if len(with_images) <= _TOKENS + _IMAGE_TOKENS:
            return with_images
        return Sample(row.text_ids[:_TOKENS])
