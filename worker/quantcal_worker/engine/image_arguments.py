"""Builds the engine arguments that depend on whether the rows have images."""

from typing import Any, Final

TEXT_ONLY: Final[dict[str, Any]] = {"language_model_only": True, "skip_tokenizer_init": True}
"""A multimodal model then builds no tower and no processor. Other models ignore the first."""
