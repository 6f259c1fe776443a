"""Resolves the settings that a spec may leave to the model or the device."""

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.source import SourceModel
from quantcal_worker.plan.types import Device
from quantcal_worker.planning import trials

DEFAULT_MAX_LENGTH = 16384


def calibrates_mtp(spec: Spec, source: SourceModel) -> bool:
    """Tells whether the job calibrates the model's multi-token prediction (MTP) layer."""
    if spec.calibration.mtp == "disabled":
        return False
    obstacle = _mtp_obstacle(spec, source)
    if obstacle and spec.calibration.mtp == "enabled":
        raise StageError(
            Cause.INVALID_MODEL, f"calibration.mtp is enabled, but {source.uri} {obstacle}"
        )
    return not obstacle


def _mtp_obstacle(spec: Spec, source: SourceModel) -> str | None:
    layers = source.config.mtp_layers
    if not layers:
        return f"has no {source.config.family.draft_count_key} in its config"
    if not source.config.family.can_serve_draft:
        return "has MTP layers that vLLM does not run"
    if len(layers) > 1:
        return "has several MTP layers, and a prefill runs only the first"
    # A round trip through transformers keeps the setting and drops the layer.
    if not spec.engine.dummy_weights and not any(n.startswith(layers[0]) for n in source.tensors):
        return f"has no tensors under {layers[0]}"
    if trials.needs_trials(spec, source) and (error := trials.why_no_draft(spec, source)):
        return f"has an MTP layer that vLLM cannot load: {error}"
    return None


def resolve_max_length(
    config: ModelConfig,
    asked: int | None,
    field: str = "dataset.maxLength",
    default: int = DEFAULT_MAX_LENGTH,
) -> int:
    """Returns the length at which rows are cut, and refuses one above the model's limit."""
    limit = config.max_length
    if asked is None:
        return min(default, limit or default)
    if limit and asked > limit:
        raise StageError(
            Cause.INVALID_SPEC, f"{field} {asked} is above the model's limit: use {limit} or less"
        )
    return asked


def resolve_dtype(spec: Spec, config: ModelConfig, device: Device) -> str:
    if config.has_mxfp4_experts or (config.quantization and device == "cpu"):
        if spec.engine.dtype not in ("auto", "bfloat16"):
            raise StageError(
                Cause.INVALID_SPEC,
                f"on {device}, vLLM runs this source in bfloat16 only: remove engine.dtype",
            )
        return "bfloat16"
    # Few CPUs have fast 16-bit arithmetic.
    return "float32" if spec.engine.dtype == "auto" and device == "cpu" else spec.engine.dtype
