"""Finds the output head of a model whose config ties it to the embedding."""

from collections.abc import Collection
from typing import Final

from quantcal_worker.model.config import ModelConfig

HEAD: Final = "lm_head.weight"
EMBEDDING: Final = "model.embed_tokens.weight"

_EMBEDDING_NAMES: Final = (
    *(".embed_tokens.weight", ".wte.weight", ".word_embeddings.weight"),
    *(".embeddings.weight", ".embed_in.weight"),
)


def is_tied(config: ModelConfig) -> bool:
    if (stated := config.document.get("tie_word_embeddings")) is not None:
        return bool(stated)
    from transformers import CONFIG_MAPPING  # Slow to import, and seldom needed.

    if config.model_type not in CONFIG_MAPPING:
        return False
    return bool(getattr(CONFIG_MAPPING[config.model_type], "tie_word_embeddings", False))


def tied_pair(config: ModelConfig, names: Collection[str]) -> tuple[str, str] | None:
    """Returns the names of the head and the embedding, if they are tied and both are stored."""
    if "text_config" in config.document and "tie_word_embeddings" not in config.document:
        return None  # Mistral 3's class ties by default, and loaders untie its published head.
    own = [name for name in names if ".layers." not in name and not name.startswith("mtp.")]
    heads = [name for name in own if f".{name}".endswith(f".{HEAD}")]
    embeddings = [name for name in own if name.endswith(_EMBEDDING_NAMES)]
    if len(heads) == len(embeddings) == 1 and is_tied(config):
        return heads[0], embeddings[0]
    return None


def head_is_the_embedding(config: ModelConfig, names: Collection[str]) -> bool:
    """Tells whether only the head of a tied pair is stored, as safetensors' save_model does."""
    has_only_head = HEAD in names and EMBEDDING not in names and "model.norm.weight" in names
    return config.is_tested and has_only_head and is_tied(config)
