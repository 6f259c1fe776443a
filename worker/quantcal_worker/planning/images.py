"""Plans what an engine needs in order to run rows with images."""

from collections.abc import Sequence

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.common import progress
from quantcal_worker.common.digests import digest
from quantcal_worker.common.errors import StageError
from quantcal_worker.dataset.processor import why_no_images
from quantcal_worker.dataset.sample import Sample
from quantcal_worker.engine.image_arguments import check_arguments_for_images
from quantcal_worker.model.source import SourceModel
from quantcal_worker.plan.types import ImageInputs

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def plan_images(spec: Spec, source: SourceModel, samples: Sequence[Sample]) -> ImageInputs | None:
    """Returns None if the samples are all text, in which case the engine loads no tower."""
    if not (most := max(len(sample.spans) for sample in samples)):
        return None
    check_arguments_for_images(spec)
    longest = max(span.stop - span.start for sample in samples for span in sample.spans)
    if source.config.family.keeps_images_whole and longest > spec.engine.max_batched_tokens:
        raise StageError(
            Cause.INVALID_SPEC,
            f"an image takes {longest:,} tokens, and this model must run them in one batch: raise "
            "engine.maxBatchedTokens",
        )
    names = [name for name in _PROCESSOR_FILES if name in source.non_weight_files]
    return ImageInputs(most_in_a_row=most, processor=digest(*map(source.read_json, names)))


def on_missing_images(spec: Spec, source: SourceModel, samples: Sequence[Sample]) -> list[str]:
    """Returns a note if a vision model is calibrated on text alone, perhaps by mistake."""
    if why_no_images(spec, source) or any(sample.spans for sample in samples):
        return []
    note = (
        "no calibration row has an image, so the checkpoint is fitted to text alone. Images are "
        "read from a message's parts, or from a column such as `image` or `images`"
    )
    progress.warn(note)
    return [note]
