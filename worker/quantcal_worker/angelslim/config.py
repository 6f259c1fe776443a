"""The keys of AngelSlim's calibration and FP8 tools that mean something here, with its defaults."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Multiplier = Annotated[float, Field(gt=0)]
Granularity = Literal["none", "per-tensor", "per-head"]
Scaling = Literal["static", "dynamic"]

_OLD_SPELLINGS = {"k_granularity": "quant_k_granularity", "v_granularity": "quant_v_granularity"}


class FlatConfig(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, strict=True, allow_inf_nan=False)

    model_path: str | None = None
    ptq_data_path: str | None = None
    output_dir: str | None = None
    input_bf16_hf_path: str | None = None
    input_vllm_ac_json_path: str | None = None
    output_fp8_hf_path: str | None = None

    tp_size: Count = 1
    dp_size: Count = 1
    placement_strategy: Literal["PACK", "STRICT_PACK", "SPREAD", "STRICT_SPREAD"] = "PACK"
    ray_address: str | None = None
    num_samples: Count = 512
    max_length: Count | None = None
    """Its default of 16384 is also ours, which gives way to a model's lower limit."""
    skip_weight_loading: bool = False
    verbose: bool = False
    enable_mtp: bool = False
    auto_detect_mtp: bool = False

    kv_granularity: Granularity = "per-tensor"
    per_head: bool = False
    """How the config of its KV-only tool says the same."""
    search_kv_scale: bool = False
    search_kv_num_samples: Count = 64
    search_kv_min_multiplier: Multiplier = 0.8
    search_kv_max_multiplier: Multiplier = 16.0
    search_kv_num_steps: Count = 50

    block_size: list[int] = Field([-1, -1], min_length=2, max_length=2)
    num_workers: Count = 16
    k_scheme: Scaling = "static"
    v_scheme: Scaling = "static"
    quant_k_granularity: Granularity = "per-head"
    quant_v_granularity: Granularity = "per-head"

    @classmethod
    def parse(cls, document: dict[Any, Any]) -> Self:
        given = {_spelling(key): value for key, value in document.items()}
        return cls.model_validate({k: v for k, v in given.items() if v not in (None, "")})


def is_flat_config(document: object) -> bool:
    if not isinstance(document, dict) or document.keys() & {"apiVersion", "kind", "spec"}:
        return False
    return any(_spelling(key) in FlatConfig.model_fields for key in document)


def _spelling(key: object) -> str:
    name = str(key).replace("-", "_")
    return _OLD_SPELLINGS.get(name, name)
