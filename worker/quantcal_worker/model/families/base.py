"""The base class of model families, with the defaults that most decoders share."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, Final, NamedTuple

from quantcal_worker.model.names import experts_of, layer_of, tower_of, whole_module
from quantcal_worker.model.stacks import BLOCK_SCALE, TRANSFORMERS_STACKS, Stacks, split_stacks
from quantcal_worker.storage.safetensors import StoredTensor

_GATES: Final = re.compile(
    r"\.(gate|router|shared_expert_gate|indexer|in_proj_(a|b|ba)|x_proj|dt_proj)(\.|$)"
)
"""These modules choose experts or tokens, or how much of a recurrent state is kept. A small error
would change the choice, or would add up along the sequence."""


def is_gate(module: str) -> bool:
    return _GATES.search(module) is not None


class SmoothingRules(NamedTuple):
    """Which linear modules of a layer read which tensor. Patterns match names within the layer."""

    norm_readers: Mapping[str, str]
    """The modules that read each norm, routers and other gates included."""
    others: str
    """The modules that are known to read none of those norms. An unknown one rules them all out."""
    up_projections: Mapping[str, str]
    """For each name of a down projection, the sibling whose last outputs scale its input."""
    up_power: int = 1
    """The down projection's input follows those outputs to this power."""
    norm_offset: int = 0
    """A norm multiplies by its weight plus this."""

    def with_readers(self, **norm_readers: str) -> "SmoothingRules":
        return self._replace(norm_readers={**self.norm_readers, **norm_readers})


class Family:
    architecture: ClassVar[str | None] = None
    """The class that tests have run. Its config and tensor names are checked without vLLM."""
    decoder_types: ClassVar[tuple[str, ...]] = ()
    """The tested `model_type`s of the decoder, if that class can wrap others too."""
    defaults: ClassVar[Mapping[str, int]] = {}
    """The sizes that published configs leave to the defaults of transformers' class."""
    derives_head_dim: ClassVar[bool] = False
    """Whether a config without `head_dim` means the hidden size over the heads."""
    mlp_block: ClassVar[str] = "mlp"
    """The child of a layer that holds its MLP, or its router and its experts."""
    router_module: ClassVar[str] = "gate"
    """The router's name within `mlp_block`."""
    expert_width_keys: ClassVar[tuple[str, ...]] = ("moe_intermediate_size",)
    """The config keys that may state an expert's width. The first that is there counts."""
    shared_experts: ClassVar[Mapping[str, str]] = {}
    """The shared experts' name within `mlp_block`, and the config key that counts them."""
    unusual_shapes: ClassVar[str | None] = None
    """A pattern for the modules of a layer whose shapes do not follow the usual formulas."""
    split_keys: ClassVar[tuple[str, ...]] = ()
    """The config keys of further sizes that tensor parallelism must divide, unless they are 1."""
    outer_weights: ClassVar[tuple[str, str]] = ("embed_tokens", "norm")
    """The names of the embedding and of the norm after the last layer."""
    absent_projections: ClassVar[tuple[str, ...]] = ()
    """The projections that a layer may lack, though it has their usual siblings."""
    draft_count_key: ClassVar[str] = "num_nextn_predict_layers"
    """The config key that counts the MTP layers."""
    stores_draft_apart: ClassVar[bool] = False
    """Whether the MTP layers are under `mtp.`, and not numbered on from the model's own."""
    can_serve_draft: ClassVar[bool] = True
    draft_renames_kv_scales: ClassVar[bool] = True
    """Whether the draft's loader finds KV scales under their usual names, and not only its own."""
    names_draft_head: ClassVar[bool] = True
    """Whether vLLM gives the draft's head a name, by which a config could leave it unquantized."""
    smoothing: ClassVar[SmoothingRules | None] = None
    """A family has rules only if a test shows that they leave its logits unchanged."""
    fused_modules: ClassVar[Mapping[tuple[str, ...], str]] = {
        ("q_proj", "k_proj", "v_proj"): "qkv_proj",
        ("q_a_proj", "kv_a_proj_with_mqa"): "fused_qkv_a_proj",
        ("gate_proj", "up_proj"): "gate_up_proj",
        ("w1", "w3"): "gate_up_proj",
        ("in_proj_qkv", "in_proj_z"): "in_proj_qkvz",
        ("in_proj_b", "in_proj_a"): "in_proj_ba",
    }
    """What vLLM calls each set of siblings that it runs as one module."""
    never_quantized: ClassVar[tuple[str, ...]] = (
        # The head's error would go straight into the logits.
        "lm_head",
        # vLLM loads these parts of an MTP layer as plain modules.
        *("eh_proj", "shared_head.head"),
        # vLLM turns this part of MLA back into floats at load, through its input scale.
        "kv_b_proj",
    )
    calls_per_token: ClassVar[Mapping[str, int]] = {}
    """The modules that run more than once for each token, by the end of their names."""
    published_stacks: ClassVar[Stacks] = {}
    """The stacks of experts in the family's published checkpoints."""
    keeps_images_whole: ClassVar[bool] = False
    """Whether an image's tokens may attend to each other, so that one batch must hold them all."""
    long_context_threshold: ClassVar[int | None] = None
    """The `max_model_len` above which vLLM changes the family's attention for all rows."""
    keeps_experts: ClassVar[bool] = False
    """Whether a checkpoint takes the routed experts over from the source unchanged."""
    transformers_needs_stacks: ClassVar[bool] = False
    """Whether transformers lacks a rule for loading the family's experts one by one."""
    in_memory_renames: ClassVar[Mapping[str, str] | None] = None
    """transformers stacks experts in memory, where it may also have names of its own. These
    replacements give the published names. Some families interleave gate and up under the same
    names, so with None such stacks are not taken apart."""

    def layer_types(self, settings: Mapping[str, Any]) -> list[str]:
        """Returns each layer's kind in the family's own words, or nothing if none is stated."""
        stated = map(settings.get, ("layer_types", "layers_block_type", "hybrid_override_pattern"))
        return list(map(str, next((each for each in stated if isinstance(each, list | str)), ())))

    def draft_count(self, settings: Mapping[str, Any]) -> object:
        """Returns what the language model's `settings` give as the number of MTP layers."""
        return settings.get(self.draft_count_key)

    def smoothing_rules(self, settings: Mapping[str, Any]) -> SmoothingRules | None:
        return self.smoothing

    def residual_factor(self, settings: Mapping[str, Any]) -> float | None:
        """Returns the factor with which a block's output is added to the residual stream.

        It is None if a norm comes between them, or if that is not known.
        """
        return 1.0 if self.architecture else None

    def required_parts(self, layer_type: str) -> set[str]:
        """Returns the tensors that every layer of this type has, by their names within it."""
        norms = {"input_layernorm.weight", "post_attention_layernorm.weight"}
        if layer_type == "linear_attention":
            return norms | {"linear_attn.out_proj.weight"}
        return norms | {"self_attn.o_proj.weight"}

    def is_quantizable(self, module: str) -> bool:
        return bool(layer_of(module)) and not self.stays_unquantized(module)

    def stays_unquantized(self, module: str) -> bool:
        """Tells whether a module keeps its 16 bits for what it is, wherever it is."""
        is_listed = f".{module}".endswith(tuple(f".{end}" for end in self.never_quantized))
        return is_listed or is_gate(module) or bool(tower_of(module))

    def fused_name(self, module: str, modules: Collection[str]) -> str:
        """Returns the module that vLLM runs this one in, which is also its key in the artifacts."""
        parent, _, leaf = module.rpartition(".")
        for members, fused in self.fused_modules.items():
            if leaf in members and all(f"{parent}.{member}" in modules for member in members):
                return f"{parent}.{fused}"
        return f"{parent}.down_proj" if leaf == "w2" and experts_of(module) else module

    def loader_names(self, fused: str) -> tuple[str, ...]:
        """Returns what loaders look for in an ignore list. A layer's experts share one name."""
        return (whole_module(fused),)

    def why_unloadable(self, module: str, weight_strategy: str, format_name: str) -> str | None:
        """Says why vLLM could not load this module from such a checkpoint, if it could not."""
        return None

    def unused_tensors(self, cache_sharing_layers: Iterable[int]) -> tuple[str, ...]:
        """Returns the ends of the decoder's tensors for which engines build no module."""
        parts = ("k_proj.weight", "k_proj.bias", "v_proj.weight", "v_proj.bias", "k_norm.weight")
        layers = (f".layers.{layer}.self_attn" for layer in cache_sharing_layers)
        # Old checkpoints also store a buffer that is -inf in float16.
        return (*(f"{layer}.{part}" for layer in layers for part in parts), ".masked_bias")

    def needs_unstacking(self, names: Collection[str]) -> bool:
        """Tells whether vLLM can load a source only in the form that `unstack` gives it."""
        scales = tuple(end + BLOCK_SCALE for end in self.published_stacks)
        return self._is_saved_from_memory(names) or any(name.endswith(scales) for name in names)

    def unstack(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Returns the tensors as vLLM loads them. An expert's are ranges of its stacks' bytes."""
        if not self._is_saved_from_memory(tensors):
            return split_stacks(tensors, self.published_stacks)
        published = split_stacks(tensors, TRANSFORMERS_STACKS)
        for old, new in (self.in_memory_renames or {}).items():
            published = {name.replace(old, new): piece for name, piece in published.items()}
        return published

    def _is_saved_from_memory(self, names: Iterable[str]) -> bool:
        is_stacked = any(name.endswith(tuple(TRANSFORMERS_STACKS)) for name in names)
        return is_stacked and self.in_memory_renames is not None
