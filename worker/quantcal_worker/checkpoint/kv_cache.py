"""Which KV scales a checkpoint holds."""

from collections.abc import Iterable, Mapping

from quantcal_api.outcome import Cause
from quantcal_api.schemes import Format
from quantcal_api.spec import Quantization
from quantcal_worker.checkpoint import modules
from quantcal_worker.checkpoint.formats.base import KvForm
from quantcal_worker.errors import StageError
from quantcal_worker.planning.plan import Coverage
from quantcal_worker.source.model import SourceModel


def kv_forms(quantization: Quantization, coverage: Coverage) -> dict[str, KvForm]:
    """By side, k or v."""
    if (asked := quantization.kv_cache) is None:
        return {}
    measured: KvForm = "per-head" if coverage.kv_granularity == "per-head" else "per-tensor"
    return {
        "k": "dynamic" if asked.k == "dynamic" else asked.k_granularity or measured,
        "v": "dynamic" if asked.v == "dynamic" else asked.v_granularity or measured,
    }


def cached_sides(
    source: SourceModel,
    tensors: Iterable[str],
    forms: Mapping[str, KvForm],
    uncalibrated: tuple[str, ...],
    format_: Format,
) -> list[tuple[str, str]]:
    """Every attention block gets its scales, whether or not its weights are quantized."""
    if not (sides := [side for side, form in forms.items() if form != "dynamic"]):
        return []
    blocks = modules.attention_blocks(tensors)
    if format_ == "angelslim":  # Its own configs ask for KV scales and leave MTP out.
        blocks = [block for block in blocks if not block.startswith(uncalibrated)]
    if source.config.has_latent_attention:
        obstacle = "uses MLA, whose KV scale vLLM does not load from a checkpoint"
    elif not blocks:
        obstacle = "has no self_attn modules to hold KV scales"
    elif any(block.startswith(uncalibrated) for block in blocks):
        obstacle = (
            "has an attention block that is not calibrated, such as MTP's, and would get no scale"
        )
    else:
        return [(block, side) for block in blocks for side in sides]
    raise StageError(Cause.INVALID_MODEL, f"{source.uri} {obstacle}: remove quantization.kvCache")
