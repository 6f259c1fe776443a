"""Tells from its config whether a source is a model that generates text."""

import re
from typing import Final

from quantcal_worker.model.config import CONFIG, ModelConfig

_NOT_GENERATIVE: Final = re.compile(
    r"(?<!LMHead)(?<!Chat)(?<!LM)(?<!Diffusion)Model$|ColBERT|^ColQwen"
    r"|For\w*(Classification|Reward\w*|MaskedLM|QuestionAnswering|MultipleChoice|PreTraining"
    r"|TextEncoding|Embedding|Retrieval|Ranking|JointSchema)$"
)


def why_not_generative(config: ModelConfig, pools: bool) -> str | None:
    """Says why the model generates no text. `pools` says that it has a pooling module."""
    if pools:
        return "its modules.json makes it an embedding model"
    names = config.architectures
    if names and all(map(_NOT_GENERATIVE.search, names)):
        return f"its {CONFIG} makes it a {names[0]}"
    if (
        config.text.get("is_causal") is False
        or config.text.get("use_bidirectional_attention") is True
    ):
        return f"its {CONFIG} makes its attention bidirectional"
    return None
