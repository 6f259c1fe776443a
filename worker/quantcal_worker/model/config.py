"""Reads from config.json the facts that planning needs. A fact that is not stated is None."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from quantcal_worker.model.families import family_of
from quantcal_worker.model.families.base import Family, SmoothingRules
from quantcal_worker.model.names import APART_DRAFT

CONFIG = "config.json"
CARD = "README.md"
WEIGHTS_KEY = "transformers_weights"
"""This key names the file that transformers loads in place of the usual ones."""


@dataclass(frozen=True)
class ModelConfig:
    document: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads the config of a model that has been fetched, and so checked."""
        return cls(json.loads((folder / CONFIG).read_bytes()))

    def unquantized(self) -> "ModelConfig":
        """Returns the config without the keys that describe the source's files."""
        left_out = ("quantization_config", WEIGHTS_KEY)
        document = {k: v for k, v in self.document.items() if k not in left_out}
        if isinstance(text := document.get("text_config"), dict):
            document["text_config"] = ModelConfig(text).unquantized().document
        return ModelConfig(document)

    @property
    def dtype(self) -> str | None:
        stated = (
            part.get(key) for part in (self.document, self.text) for key in ("dtype", "torch_dtype")
        )
        return next((name for name in stated if name and isinstance(name, str)), None)

    @property
    def model_type(self) -> str:
        return str(self.document.get("model_type", ""))

    @property
    def family(self) -> Family:
        return family_of(self.model_type)

    @property
    def smoothing_rules(self) -> SmoothingRules | None:
        return self.family.smoothing_rules(self.text)

    @property
    def architectures(self) -> list[str]:
        names = self.document.get("architectures")
        return list(map(str, names)) if isinstance(names, list) else []

    @property
    def is_tested_architecture(self) -> bool:
        """Whether the class is the tested one. A multimodal class may share its model_type."""
        family, decoder = self.family, self.text.get("model_type")
        has_other_decoder = family.decoder_types and decoder not in (None, *family.decoder_types)
        return self.architectures == [family.architecture] and not has_other_decoder

    @property
    def is_tested(self) -> bool:
        return self.family.architecture is not None

    @property
    def layers(self) -> int | None:
        return self.number("num_hidden_layers") or len(self.layer_types) or None

    @property
    def layer_types(self) -> list[str]:
        return self.family.layer_types(self.text)

    @property
    def experts(self) -> int | None:
        """The number of routed experts in a sparse layer."""
        stated = map(self.number, ("n_routed_experts", "num_local_experts", "num_experts"))
        return min(filter(None, stated), default=None)  # Pruning may leave an alias behind.

    @property
    def query_heads(self) -> int | None:
        return self.number("num_attention_heads", "n_head")

    @property
    def kv_heads(self) -> int | None:
        return self.number("num_key_value_heads") or self.query_heads

    @property
    def mlp_width(self) -> int | None:
        return self.number("intermediate_size")

    @property
    def expert_width(self) -> int | None:
        return self.number("expert_hidden_dim", "moe_intermediate_size")

    @property
    def split_input_widths(self) -> dict[str, int]:
        """The widths of the plain linear modules' inputs that tensor parallelism splits."""
        count = self.number("n_shared_experts", "num_shared_experts") or 0
        shared = self.number("shared_expert_intermediate_size") or count * (self.expert_width or 0)
        has_mlp = not self.experts or self.number("first_k_dense_replace")
        head_size = self.number("v_head_dim", "head_dim") or 0
        widths = {
            "MLP": self.mlp_width if has_mlp else 0,
            "shared experts": shared,
            "attention output": head_size * (self.query_heads or 0),
        }
        return {part: width for part, width in widths.items() if width}

    @property
    def has_latent_attention(self) -> bool:
        return self.number("kv_lora_rank") is not None

    @property
    def mtp_layers(self) -> list[str]:
        """The prefix of each multi-token prediction (MTP) layer that the config allows for."""
        count = self.family.draft_count(self.text)
        if type(count) is not int or not self.layers:
            return []
        if self.family.stores_draft_apart:
            return [APART_DRAFT] * count
        return [f"model.layers.{self.layers + n}." for n in range(count)]

    def draft_prefixes(self, *, except_served: bool = False) -> tuple[str, ...]:
        """Returns the prefixes of the MTP tensors, or only of those that vLLM never runs."""
        served = self.mtp_layers if except_served else []
        prefixes = dict.fromkeys((APART_DRAFT, *self.mtp_layers))
        return tuple(prefix for prefix in prefixes if prefix not in served)

    @property
    def fewest_parameters(self) -> int:
        """A lower bound of the parameters: one embedding, plain attention and the MLPs."""
        hidden, layers = self.number("hidden_size") or 0, self.layers or 0
        dense = (self.number("first_k_dense_replace") or 0) if self.experts else layers
        expert = self.expert_width or self.mlp_width or 0
        mlps = dense * (self.mlp_width or 0) + (layers - dense) * (self.experts or 0) * expert
        attention = 0
        if self.query_heads and self.kv_heads and not self.has_latent_attention:
            head = self.number("head_dim") or hidden // self.query_heads
            attention = 2 * head * (self.query_heads + self.kv_heads)
        return hidden * ((self.vocabulary or 0) + layers * attention + 3 * mlps)

    @property
    def cache_sharing_layers(self) -> range:
        """The last layers, which read an earlier layer's KV cache and compute none themselves."""
        layers = self.layers or 0
        return range(layers - (self.number("num_kv_shared_layers") or 0), layers)

    @property
    def vocabulary(self) -> int | None:
        return self.number("vocab_size")

    @property
    def max_length(self) -> int | None:
        stated = self.number("max_position_embeddings", "n_positions")
        rope = self._rope
        if stated and _rope_type(rope) in ("linear", "dynamic", "yarn"):
            unscaled = rope.get("original_max_position_embeddings") or stated
            return max(stated, int(unscaled * (rope.get("factor") or 1)))
        return stated

    @property
    def long_context_thresholds(self) -> list[int]:
        """Above each of these values of `max_model_len`, vLLM runs even short rows differently."""
        key = "original_max_position_embeddings"
        # A model with several kinds of layer may have a RoPE for each.
        ropes = [each for each in (self._rope, *self._rope.values()) if isinstance(each, dict)]
        unscaled = (
            rope.get(key) or self.number(key, "max_position_embeddings")
            for rope in ropes
            if _rope_type(rope) in ("longrope", "su")
        )
        return list(filter(None, [*unscaled, self.family.long_context_threshold]))

    @property
    def _rope(self) -> dict[str, Any]:
        return self.text.get("rope_parameters") or self.text.get("rope_scaling") or {}

    @property
    def quantization(self) -> dict[str, Any] | None:
        return self.document.get("quantization_config") or self.text.get("quantization_config")

    @property
    def has_usable_weights(self) -> bool:
        """Whether the weights are plain, or quantized in a way that a job can start from."""
        return bool(not self.quantization or self.fp8_block_width or self.has_mxfp4_experts)

    @property
    def has_mxfp4_experts(self) -> bool:
        """Whether the experts alone are quantized, and a checkpoint can take them as they are."""
        is_mxfp4 = (self.quantization or {}).get("quant_method") == "mxfp4"
        return is_mxfp4 and self.family.keeps_experts

    @property
    def fp8_block_width(self) -> int | None:
        """The width of a block of weights, or None unless the weights are block-FP8."""
        settings = self.quantization or {}
        block = settings.get("quant_method") == "fp8" and settings.get("weight_block_size")
        return int(block[-1]) if block else None

    @property
    def text(self) -> dict[str, Any]:
        """The language model's settings, which a multimodal model keeps one level down."""
        return self.document.get("text_config") or self.document

    def number(self, *keys: str) -> int | None:
        """Returns what `stated` does, or else the family's default."""
        stated = self.stated(*keys)
        return self.family.defaults.get(keys[0]) if stated is None else stated

    def stated(self, *keys: str) -> int | None:
        """Returns the first whole number that the language model states under these keys."""
        stated = map(self.text.get, keys)
        return next((value for value in stated if type(value) is int and value >= 0), None)


def _rope_type(rope: dict[str, Any]) -> object:
    return rope.get("rope_type", rope.get("type"))
