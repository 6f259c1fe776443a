"""Whether a job calibrates the model's multi-token prediction (MTP) layer."""

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.errors import StageError
from quantcal_worker.source.model import SourceModel


def calibrates_mtp(spec: Spec, source: SourceModel) -> bool:
    if spec.calibration.mtp == "disabled":
        return False
    obstacle = _obstacle(spec, source)
    if obstacle and spec.calibration.mtp == "enabled":
        raise StageError(
            Cause.INVALID_MODEL, f"calibration.mtp is enabled, but {source.uri} {obstacle}"
        )
    return not obstacle


def _obstacle(spec: Spec, source: SourceModel) -> str | None:
    layers = source.config.mtp_layers
    if not layers:
        return "has no num_nextn_predict_layers in its config"
    if len(layers) > 1:
        return "has several MTP layers, and a prefill runs only the first"
    # A round trip through transformers keeps the setting and drops the layer.
    if not spec.engine.dummy_weights and not any(n.startswith(layers[0]) for n in source.tensors):
        return f"has no tensors under {layers[0]}"
    return None
