"""Finds what is wrong with a checkpoint from its files alone, before an engine loads it."""

import json
from collections.abc import Iterable, Sequence
from typing import Final

from quantcal_api.outcome import Cause, Failure
from quantcal_worker.checkpoint import tensor_check
from quantcal_worker.checkpoint.model_folder import ModelFolder
from quantcal_worker.common.digests import digest_of_bytes
from quantcal_worker.common.errors import StageError, and_more
from quantcal_worker.model.config import CONFIG
from quantcal_worker.model.source import INDEX
from quantcal_worker.statistics.ranges import Ranges
from quantcal_worker.storage import Folder
from quantcal_worker.storage.backend import parallel_map
from quantcal_worker.storage.safetensors import StoredTensor
from quantcal_worker.verification.stored_scales import ScalesBySite, expected_scales, read_scales

_ADVICE: Final = "run the job again, with output.overwrite if the checkpoint is published"


def file_hashes(folder: Folder, names: Iterable[str]) -> dict[str, str]:
    """Returns the SHA-256 of each of the files that exists."""
    present = sorted(folder.files(recursive=True).keys() & set(names))
    hashes = parallel_map(lambda name: digest_of_bytes(folder.stream(name)), present)
    return dict(zip(present, hashes, strict=True))


def damage_failure(folder: Folder, names: Sequence[str]) -> Failure:
    message = f"{folder.uri} does not hold {and_more(names)} as it was written: {_ADVICE}"
    return StageError(Cause.NOT_SERVABLE, message).failure


def audit(model: ModelFolder, ranges: Ranges) -> ScalesBySite:
    """Raises the first fault, or returns the input and KV scales that an engine must load."""
    _check_foreign_files(model)
    expected = expected_scales(model.layout, ranges)
    return read_scales(expected, _loadable_tensors(model, expected), model.folder)


def _check_foreign_files(model: ModelFolder) -> None:
    folder = model.folder
    if model.has_another_config and not model.may_overwrite:
        raise StageError(
            Cause.NOT_SERVABLE,
            f"{folder.uri}/{CONFIG} is not the one that this job would serve and publish: delete "
            "it, or set output.overwrite",
        )
    if strays := sorted(set(model.output_dir.loadable()) - set(model.require_lock().files)):
        raise StageError(
            Cause.NOT_SERVABLE,
            f"{folder.uri} holds {and_more(strays)}, which this job did not write and a loader "
            "might read: move it elsewhere",
        )


def _loadable_tensors(model: ModelFolder, scales: Iterable[str]) -> dict[str, StoredTensor]:
    """Refuses a checkpoint in which a loader would miss a planned tensor or one of `scales`."""
    try:
        written, listed = tensor_check.written_tensors(model), _read_index(model.folder)
    except ValueError as error:
        raise StageError(Cause.TENSOR_MISSING, f"{error}: {_ADVICE}") from error
    # Loaders open only the files that the index lists.
    found = {name: tensor for name, tensor in written.items() if listed.get(name) == tensor.file}
    lacking = [name for _, name, _ in tensor_check.lacking(model.layout, found)]
    if missing := list(dict.fromkeys([*lacking, *(n for n in scales if n not in found)])):
        # Where a whole module is missing, the message names its weights and not its scales.
        if weights := [name for name in missing if "scale" not in name.rpartition(".")[2]]:
            raise StageError(
                Cause.TENSOR_MISSING,
                f"the checkpoint lacks {and_more(weights)}, in the type and shape that a loader "
                f"expects: {_ADVICE}",
            )
        raise StageError(
            Cause.SCALE_NOT_LOADED,
            f"no engine would load {and_more(missing)}: the checkpoint has nothing under that "
            f"name, in that type and shape. To mend it, {_ADVICE}",
        )
    return found


def _read_index(folder: Folder) -> dict[str, str]:
    try:
        return dict(json.loads(folder.read(INDEX))["weight_map"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{folder.uri}/{INDEX} is damaged") from error
