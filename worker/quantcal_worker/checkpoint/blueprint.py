"""All that a job's checkpoint will hold, known before any GPU is held."""

from dataclasses import dataclass
from typing import Any, Self

from quantcal_api.outcome import Cause
from quantcal_api.spec import Quantization, Spec
from quantcal_worker.checkpoint.formats import FORMATS
from quantcal_worker.checkpoint.layout import Layout, lay_out
from quantcal_worker.checkpoint.modules import site_of
from quantcal_worker.errors import StageError
from quantcal_worker.output.destination import Claim
from quantcal_worker.planning.mtp import calibrates_mtp
from quantcal_worker.planning.plan import digest
from quantcal_worker.source.model import CONFIG, INDEX, SourceModel
from quantcal_worker.statistics.names import cache_key

KV_SCALES = "model-kv-scales.safetensors"


@dataclass(frozen=True)
class Blueprint:
    layout: Layout
    caches: list[tuple[str, str]]
    """The attention block and the side, k or v, of each KV scale."""
    config: dict[str, Any]
    side_files: list[str]
    recipe: str

    @classmethod
    def draw(cls, spec: Spec, quantization: Quantization, source: SourceModel) -> Self:
        if spec.engine.dummy_weights:
            raise StageError(
                Cause.INVALID_SPEC,
                "the statistics of engine.dummyWeights would give a checkpoint wrong scales: "
                "remove `quantization` for a dry run",
            )
        granularity = spec.calibration.kv_cache.granularity if quantization.kv_cache else "none"
        format_ = FORMATS[quantization.format]
        if granularity not in format_.KV_GRANULARITIES:
            raise StageError(
                Cause.INVALID_SPEC,
                f"the {quantization.format} format cannot hold {granularity} KV scales: "
                "use compressed-tensors, or per-tensor granularity",
            )
        drafts = () if calibrates_mtp(spec, source) else source.config.mtp_layers
        layout = lay_out(source.tensors, quantization.ignore, uncalibrated=(*drafts, "mtp."))
        if quantization.kv_cache and (obstacle := _kv_obstacle(source, layout)):
            raise StageError(
                Cause.INVALID_MODEL, f"{source.uri} {obstacle}: remove quantization.kvCache"
            )
        quantization_config = format_.quantization_config(layout, granularity)
        return cls(
            layout,
            caches=[(a, side) for a in layout.attention for side in "kv" if quantization.kv_cache],
            config=source.config.document | {"quantization_config": quantization_config},
            side_files=list(source.side_files),
            recipe=digest(
                spec.calibration,
                quantization.changed(parallelism=1),
                {name: (file.size, file.version) for name, file in source.side_files.items()},
            ),
        )

    @property
    def weight_files(self) -> list[str]:
        return [shard.file for shard in self.layout.shards] + [KV_SCALES] * bool(self.caches)

    @property
    def needed_sites(self) -> list[str]:
        caches = [cache_key(f"{attention}.attn", side) for attention, side in self.caches]
        return [*dict.fromkeys(site_of(group.name) for group in self.layout.groups), *caches]

    def claim(self, fingerprint: str) -> Claim:
        files = [CONFIG, INDEX, *self.weight_files, *self.side_files]
        return Claim(fingerprint=fingerprint, recipe=self.recipe, files=files)


def _kv_obstacle(source: SourceModel, layout: Layout) -> str | None:
    if source.config.has_latent_attention:
        return "uses MLA, whose KV scale vLLM does not load from a checkpoint"
    if not layout.attention:
        return "has no self_attn modules to hold KV scales"
    if len(layout.attention) < sum(name.endswith(".o_proj.weight") for name in layout.tensors):
        return (
            "has an attention block that is not calibrated, such as MTP's, and would get no scale"
        )
    return None
