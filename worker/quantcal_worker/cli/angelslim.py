"""Imports the flat config of AngelSlim's calibration and FP8 tools as a spec.

A config that no spec can express raises ValueError.
"""

import difflib
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from quantcal_api.spec import Parallelism
from quantcal_worker.common import paths, progress
from quantcal_worker.statistics import file_names

Section = dict[str, Any]
Count = Annotated[int, Field(ge=1)]
Multiplier = Annotated[float, Field(gt=0)]
Granularity = Literal["none", "per-tensor", "per-head"]
Scaling = Literal["static", "dynamic"]

DESCRIPTION = (
    "a config of AngelSlim's vLLM calibration, which has keys such as model_path and output_dir "
    "at its top level"
)
_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}")
_OUTPUT_FOLDER = ".quantcal"
"""The folder for the job's work and report, inside one that the config names for writing."""


class FlatConfig(BaseModel):
    """The keys that have a meaning in quantcal, with AngelSlim's defaults."""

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
    """None stands for the spec's default: 16384 as in AngelSlim, or the model's lower limit."""
    skip_weight_loading: bool = False
    verbose: bool = False
    enable_mtp: bool = False
    auto_detect_mtp: bool = False

    kv_granularity: Granularity = "per-tensor"
    per_head: bool = False
    """The spelling of `kv_granularity: per-head` in the config of AngelSlim's KV-only tool."""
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


def is_config(document: object) -> bool:
    if not isinstance(document, dict) or document.keys() & {"apiVersion", "kind", "spec"}:
        return False
    return any(str(key).replace("-", "_") in FlatConfig.model_fields for key in document)


def read_config(document: Any) -> FlatConfig | None:
    """Returns None if the document is not AngelSlim's."""
    if isinstance(document, dict) and "compression" in document:
        raise ValueError(f"AngelSlim's nested configs are not read, only {DESCRIPTION}")
    if not is_config(document):
        return None
    given = {str(key).replace("-", "_"): value for key, value in document.items()}
    return FlatConfig.model_validate({k: v for k, v in given.items() if v not in (None, "")})


def to_spec(config: FlatConfig) -> Section:
    if unused := config.model_extra:
        progress.warn(
            f"these keys have no meaning here: {', '.join(map(_with_suggestion, unused))}"
        )
    written = config.output_dir and _uri(config.output_dir)
    read = _uri(config.input_vllm_ac_json_path) if config.input_vllm_ac_json_path else written
    if read and (read != written or not config.ptq_data_path):
        return _from_statistics(config, read)
    return _with_calibration(config)


def _with_suggestion(key: str) -> str:
    near = difflib.get_close_matches(key, FlatConfig.model_fields, 1, 0.8)
    return f"{key} (did you mean {near[0]}?)" if near else key


def _from_statistics(config: FlatConfig, folder: str) -> Section:
    if config.ptq_data_path:
        progress.warn("input_vllm_ac_json_path is not output_dir, so nothing is calibrated")
    if not config.output_fp8_hf_path:
        raise ValueError("set ptq_data_path to calibrate, or output_fp8_hf_path to quantize")
    checkpoint = _uri(config.output_fp8_hf_path)
    has_kv = config.kv_granularity != "none" and _may_hold_kv_ranges(folder)
    return {
        "model": {"uri": _model_uri(config.input_bf16_hf_path or _required(config, "model_path"))},
        "parallelism": _parallelism(config),
        "calibration": {"from": folder},
        "quantization": _quantization(config, has_kv=has_kv),
        "output": {"uri": f"{checkpoint}/{_OUTPUT_FOLDER}", "modelUri": checkpoint},
    }


def _with_calibration(config: FlatConfig) -> Section:
    model = _model_uri(_required(config, "model_path"))
    if config.input_bf16_hf_path and _model_uri(config.input_bf16_hf_path) != model:
        raise ValueError(
            "input_bf16_hf_path is not model_path: a model is quantized only with its own "
            "statistics, so remove one of them"
        )
    dataset = {"uri": _uri(_required(config, "ptq_data_path")), "samples": config.num_samples}
    folder = _uri(_required(config, "output_dir"))
    calibration = _calibration(config)
    spec: Section = {
        "model": {"uri": model},
        "dataset": dataset | ({"maxLength": config.max_length} if config.max_length else {}),
        "parallelism": _parallelism(config),
        "calibration": calibration,
    }
    output = {"uri": f"{folder}/{_OUTPUT_FOLDER}", "calibrationUri": folder}
    if config.skip_weight_loading:
        spec["engine"] = {"dummyWeights": True}
        if config.output_fp8_hf_path:
            progress.warn("skip_weight_loading gives wrong scales, so no checkpoint is written")
    elif config.output_fp8_hf_path:
        has_kv = calibration["kvCache"]["granularity"] != "none"
        spec["quantization"] = _quantization(config, has_kv=has_kv)
        output["modelUri"] = _uri(config.output_fp8_hf_path)
    return spec | {"output": output}


def _parallelism(config: FlatConfig) -> Section:
    width, usual = config.tp_size, Parallelism().gpus_per_node
    section: Section = {
        "dataParallel": config.dp_size,
        "tensorParallel": width,
        "placementStrategy": config.placement_strategy,
    }
    # AngelSlim does not say how wide a node is, and the usual width cannot hold these.
    if width > usual and config.placement_strategy == "STRICT_PACK":
        section["gpusPerNode"] = width
    elif width > usual and width % usual:
        section["gpusPerNode"] = max(n for n in range(1, usual) if width % n == 0)
    return section


def _calibration(config: FlatConfig) -> Section:
    kv_cache: Section = {"granularity": "per-head" if config.per_head else config.kv_granularity}
    if config.search_kv_scale and kv_cache["granularity"] != "none":
        kv_cache["search"] = {
            "samples": config.search_kv_num_samples,
            "minMultiplier": config.search_kv_min_multiplier,
            "maxMultiplier": config.search_kv_max_multiplier,
            "steps": config.search_kv_num_steps,
        }
    mtp = "enabled" if config.enable_mtp else "auto" if config.auto_detect_mtp else "disabled"
    return {"mtp": mtp, "kvCache": kv_cache}


def _quantization(config: FlatConfig, *, has_kv: bool) -> Section:
    kv_cache = _kv_scales(config, has_kv=has_kv)
    section: Section = {"scheme": "fp8-static", "format": "angelslim"}
    if config.block_size == [128, 128]:
        if "dynamic" in (config.k_scheme, config.v_scheme):
            raise ValueError("a dynamic k_scheme or v_scheme needs a block_size of [-1, -1]")
        progress.warn(
            "AngelSlim's layout has no block scales, so the checkpoint is fp8-block in the fp8 "
            "format, with dynamic activations and any KV scales per tensor"
        )
        section = {"scheme": "fp8-block", "format": "fp8"}
        kv_cache = kv_cache and kv_cache | {f"{side}Granularity": "per-tensor" for side in "kv"}
    elif config.block_size != [-1, -1]:
        raise ValueError(f"block_size must be [-1, -1] or [128, 128], not {config.block_size}")
    if kv_cache:
        section["kvCache"] = kv_cache
    return section | {"parallelism": config.num_workers}


def _kv_scales(config: FlatConfig, *, has_kv: bool) -> Section | None:
    sides = {
        "k": (config.k_scheme, config.quant_k_granularity),
        "v": (config.v_scheme, config.quant_v_granularity),
    }
    static = {side: asked for side, (scaling, asked) in sides.items() if scaling == "static"}
    unscaled = [side for side, asked in static.items() if asked == "none" or not has_kv]
    if len(unscaled) == len(sides):
        return None
    if unscaled:
        raise ValueError(
            f"{unscaled[0]}_scheme is static, but has no scales, and the other side is quantized: "
            "make it dynamic, or give it a granularity other than none"
        )
    # As in AngelSlim, per-head gives way to ranges that were collected per tensor.
    return {side: scaling for side, (scaling, _) in sides.items()} | {
        f"{side}Granularity": asked for side, asked in static.items() if asked == "per-tensor"
    }


def _may_hold_kv_ranges(folder: str) -> bool:
    """Looks at the statistics, as AngelSlim writes the KV scales that it finds there."""
    with suppress(OSError):
        return b'_cache"' in Path(folder, file_names.ACTIVATIONS).read_bytes()
    return True


def _required(config: FlatConfig, key: str) -> str:
    if not (value := getattr(config, key)):
        raise ValueError(f"{key} is required")
    return str(value)


def _model_uri(path: str) -> str:
    return f"hf://{path}" if _HUB_ID.fullmatch(path) and not Path(path).exists() else _uri(path)


def _uri(path: str) -> str:
    """Resolves a local path from the current directory, as AngelSlim does."""
    return path.rstrip("/") if "://" in path else paths.resolved(path)
