"""Tells from its config and its tensors' names what kind of model a source is."""

import re
from collections.abc import Collection
from typing import Final

from quantcal_worker.model.config import CONFIG, ModelConfig

_NOT_GENERATIVE: Final = re.compile(
    r"(?<!LMHead)(?<!Chat)(?<!LM)(?<!Diffusion)Model$|ColBERT|^ColQwen"
    r"|For\w*(Classification|Reward\w*|MaskedLM|QuestionAnswering|MultipleChoice|PreTraining"
    r"|TextEncoding|Embedding|Retrieval|Ranking|JointSchema)$"
)
_RECURRENT_LAYER: Final = re.compile("mamba|linear_attention|conv|hybrid|recurrent")
_RECURRENT_TENSOR: Final = re.compile(r"\.(A_log|\w*conv_?1d\.weight|conv\.conv\.weight)$")
_RECURRENT_SETTINGS: Final = (
    *("linear_conv_kernel_dim", "linear_attn_config", "mamba_d_conv"),
    *("conv_kernel", "conv_L_cache"),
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


def recurrent_part(config: ModelConfig, tensors: Collection[str]) -> str | None:
    """Returns what shows that the model has Mamba, linear-attention or convolution layers.

    Some hybrid families have members with none, so a list of layer types overrules the settings.
    """
    in_towers = re.compile("vision|visual|audio")
    for name in tensors:
        if _RECURRENT_TENSOR.search(name) and not in_towers.search(name):
            return name
    kinds = config.text.get("layer_types") or config.text.get("layers_block_type")
    if isinstance(kinds, list):
        return next(
            (f"{kind} layers" for kind in kinds if _RECURRENT_LAYER.search(str(kind))), None
        )
    if tensors:
        return None
    return next((key for key in _RECURRENT_SETTINGS if config.text.get(key)), None)
