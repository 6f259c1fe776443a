"""Builds the engine arguments that depend on whether the rows have images."""

from typing import Any, Final

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.spelling import spell
from quantcal_worker.plan.types import ImageInputs

_TEXT_ONLY: Final = {"language_model_only": True, "skip_tokenizer_init": True}
"""A multimodal model then builds no tower and no processor. Other models ignore the first."""

_FIXED: Final = {
    *("limit_mm_per_prompt", "mm_processor_cache_gb", "encoder_cache_size", "mm_encoder_only"),
    *("tokenizer", "tokenizer_mode"),
}
"""With images, these would change the planned tokens or batches."""


def image_arguments(images: ImageInputs | None, tokens_in_flight: int) -> dict[str, Any]:
    """`tokens_in_flight` is the most tokens that the running and the scheduled requests have."""
    if not images:
        return dict(_TEXT_ONLY)
    return {
        "limit_mm_per_prompt": {"image": images.most_in_a_row, "video": 0, "audio": 0},
        # The rows were planned with this tokenizer, even if the model has Mistral's too.
        "tokenizer_mode": "hf",
        # Without this cache vLLM reuses no tower output either, so a batch is the same whatever
        # its replica ran before.
        "mm_processor_cache_gb": 0,
        # The scheduler would split a batch whose images did not fit beside those of the last.
        "encoder_cache_size": tokens_in_flight,
    }


def check_arguments_for_images(spec: Spec) -> None:
    """Refuses the arguments with which an engine would not run the images as they were planned."""
    # The source and the checkpoint must be shown the same pixels.
    both_models = {"mm_processor_kwargs", "language_model_only"}
    for field, given, refused in (
        ("engine.args", spec.engine.args, _FIXED),
        ("verification.args", spec.verification.args, _FIXED | both_models),
    ):
        for name in sorted(refused.intersection(map(spell, given))):
            advice = "move it to engine.args" if name in both_models else "remove it"
            raise StageError(
                Cause.INVALID_SPEC, f"{field}: the rows have images, so {name} is fixed: {advice}"
            )
