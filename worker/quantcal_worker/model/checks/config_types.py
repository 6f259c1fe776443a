"""Finds a value of the wrong type in config.json, among those that planning computes with."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Final

from pydantic import Field, TypeAdapter, ValidationError

_Number = Annotated[float, Field(ge=0, lt=2**53)]
_Whole = Annotated[_Number, Field(multiple_of=1)]
_Block = Annotated[list[Annotated[_Whole, Field(gt=0)]], Field(min_length=2, max_length=2)]
_Rule = tuple[TypeAdapter[Any], str]

_OBJECT: Final[_Rule] = (TypeAdapter(dict), "an object")
_TEXT: Final[_Rule] = (TypeAdapter(str), "a string")
_NUMBER: Final[_Rule] = (TypeAdapter(_Number), "a number")
_COUNT: Final[_Rule] = (
    TypeAdapter(Annotated[_Whole, Field(le=65536)]),
    "a whole number up to 65536",
)
_SIZE: Final[_Rule] = (TypeAdapter(_Whole | list[_Whole]), "a whole number")

_OF_ANY_MODEL: Final[dict[str, _Rule]] = {
    **dict.fromkeys(("model_type", "transformers_weights"), _TEXT),
    **dict.fromkeys(("text_config", "quantization_config"), _OBJECT),
    "quantization_config.weight_block_size": (TypeAdapter(_Block), "two whole numbers above 0"),
    **{
        f"quantization_config.{key}": (TypeAdapter(list), "a list of modules")
        for key in ("ignored_layers", "modules_to_not_convert")
    },
    **dict.fromkeys(("rope_parameters", "rope_scaling"), _OBJECT),
    **{
        f"{rope}.{key}": _NUMBER
        for rope in ("rope_parameters", "rope_scaling")
        for key in ("factor", "original_max_position_embeddings")
    },
}
# Other families may give these names other types, and vLLM is asked about them.
_OF_TESTED_FAMILIES: Final[dict[str, _Rule]] = {
    **dict.fromkeys(("dtype", "torch_dtype"), _TEXT),
    "architectures": (TypeAdapter(list[str]), "a list of names"),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), _COUNT),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), _COUNT),
    **dict.fromkeys(("num_nextn_predict_layers", "num_kv_shared_layers"), _COUNT),
    **dict.fromkeys(
        ("mtp_num_hidden_layers", "num_mtp_modules", "full_attention_interval"), _COUNT
    ),
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), _SIZE),
    **dict.fromkeys(("head_dim", "vocab_size", "max_position_embeddings"), _SIZE),
}


def wrong_types(document: dict[str, Any], *, tested: bool) -> Iterator[str]:
    rules = _OF_ANY_MODEL | (_OF_TESTED_FAMILIES if tested else {})
    for prefix in ("", "text_config."):
        for path, (adapter, wanted) in rules.items():
            value: Any = document
            for key in f"{prefix}{path}".split("."):
                value = value.get(key) if isinstance(value, dict) else None
            try:
                if value is not None:
                    adapter.validate_python(value, strict=True)
            except ValidationError:
                yield f"{prefix}{path} must be {wanted}, not {json.dumps(value)[:40]}"
