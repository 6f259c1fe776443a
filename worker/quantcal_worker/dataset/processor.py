"""Asks the model's own processor which tokens stand for an image."""

from functools import cached_property
from typing import Any

import PIL.Image

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.spelling import spell
from quantcal_worker.model.source import SourceModel


def why_no_images(spec: Spec, source: SourceModel) -> str | None:
    """Returns why the job's engines can take no images, or None if they can."""
    if not source.config.document.get("vision_config"):
        return "the model takes no images"
    arguments = _engine_arguments(spec)
    if arguments.get("language_model_only"):
        return "engine.args.language_model_only turns images off"
    match arguments.get("limit_mm_per_prompt"):
        case {"image": 0 | {"count": 0}}:
            return "engine.args.limit_mm_per_prompt turns images off"
    return None


class Processor:
    """The processor is loaded for the first image, so a job of text rows needs none."""

    def __init__(self, spec: Spec, source: SourceModel) -> None:
        self._source, self._trust_remote_code = source, spec.model.trust_remote_code
        self._settings = _engine_arguments(spec).get("mm_processor_kwargs") or {}

    @property
    def placeholder(self) -> str:
        """The token that the chat template writes for an image."""
        return str(self._loaded.image_token)

    def expand(self, picture: PIL.Image.Image) -> str:
        """Returns the text that takes the placeholder's place, or raises ValueError."""
        processor, text = self._loaded, [self.placeholder]
        try:
            inputs = processor(
                text=text, images=[picture], add_special_tokens=False, **self._settings
            )
        except Exception as error:  # Each kind of processor fails in its own way.
            given = " with engine.args.mm_processor_kwargs" if self._settings else ""
            raise ValueError(f"the model's processor refuses it{given}: {error}") from error
        ids = inputs["input_ids"][0]
        return str(processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    @cached_property
    def _loaded(self) -> Any:
        from transformers import AutoProcessor  # Slow to import.

        folder = self._source.fetch(weights=False)
        problem = f"the rows have images, but the processor of {self._source.uri}"
        try:
            processor = AutoProcessor.from_pretrained(
                folder, trust_remote_code=self._trust_remote_code, mistral_format=False
            )
        except Exception as error:  # Each kind of processor fails in its own way.
            raise StageError(Cause.INVALID_MODEL, f"{problem} cannot be loaded: {error}") from error
        if not (hasattr(processor, "image_processor") and getattr(processor, "image_token", None)):
            raise StageError(
                Cause.INVALID_MODEL,
                f"{problem} is missing, or names no image token: add the model's "
                "processor_config.json and preprocessor_config.json",
            )
        return processor


def _engine_arguments(spec: Spec) -> dict[str, Any]:
    return {spell(name): value for name, value in spec.engine.args.items()}
