"""Plans what an engine needs in order to run rows with images."""

from collections.abc import Sequence

from quantcal_api.spec import Spec
from quantcal_worker.common.digests import digest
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
    names = [name for name in _PROCESSOR_FILES if name in source.non_weight_files]
    return ImageInputs(most_in_a_row=most, processor=digest(*map(source.read_json, names)))
