"""Merges the units' partial results, and writes the artifacts into the output's calibration/."""

import json
from collections.abc import Iterator
from functools import reduce

from quantcal_api.outcome import Cause, ExitCode
from quantcal_worker.common import progress
from quantcal_worker.common.damage import DamagedWorkError
from quantcal_worker.common.digests import digest_of_bytes
from quantcal_worker.common.errors import StageError
from quantcal_worker.statistics import codec, file_names
from quantcal_worker.statistics.artifacts import build_artifacts, unrouted_experts
from quantcal_worker.statistics.manifest import build_manifest
from quantcal_worker.statistics.observation import Statistics, merge
from quantcal_worker.statistics.ranges import checked_manifest
from quantcal_worker.workspace.context import JobContext


def merge_partials(job: JobContext) -> Statistics:
    """Reads one partial result at a time, so that memory does not grow with their number."""
    progress.say(f"Merging {progress.counted(len(job.plan.units), 'unit')}")
    statistics = reduce(merge, _read_partials(job))
    if unrouted := unrouted_experts(statistics):
        progress.warn(
            f"no token reached {len(unrouted)} of the experts, such as {unrouted[0]}. They take "
            "their layer's range; more varied samples would measure them"
        )
    return statistics


def write_artifacts(job: JobContext, statistics: Statistics) -> None:
    """Writes the manifest last, because its presence marks the artifacts as complete."""
    artifacts = build_artifacts(statistics, job.spec.calibration.kv_cache)
    files = {name: _as_json(artifact) for name, artifact in artifacts.items()}
    files[file_names.STATISTICS] = codec.encode(statistics)
    files[file_names.MANIFEST] = _as_json(build_manifest(job.plan, statistics, files).model_dump())

    output_dir = job.workspace.output_dir(job.plan, "calibration")
    run_id = job.workspace.run_id(job.plan, "calibration")
    manifest = digest_of_bytes([files[file_names.MANIFEST]])
    output_dir.update_lock(run_id, files=list(files), hashes={file_names.MANIFEST: manifest})
    for name, content in files.items():
        output_dir.require_lock(run_id)
        output_dir.folder.write(name, content)


def discard_if_damaged(job: JobContext) -> bool:
    """Deletes the manifest if the artifacts do not match it, and returns whether it did.

    The user may have edited a finished job's artifacts, so only output.overwrite discards those.
    """
    plan, workspace = job.plan, job.workspace
    if not job.spec.calibrates:
        return False
    output_dir = workspace.output_dir(plan, "calibration")
    is_kept = output_dir.require_lock(workspace.run_id(plan, "calibration")).state == "kept"
    if is_kept and not job.spec.output.overwrite:
        return False
    try:
        checked_manifest(output_dir.folder)
    except StageError as error:
        if error.cause.exit_code is ExitCode.FAULT:
            raise
        progress.warn(f"the artifacts in {output_dir.folder.uri} are damaged, and are made again")
        output_dir.folder.delete([file_names.MANIFEST])
        return True
    return False


def _read_partials(job: JobContext) -> Iterator[Statistics]:
    """Finds every damaged result in one pass, so that one more calibration replaces them all."""
    work, units = job.work, job.plan.units
    if not (missing := work.unfinished(units)):
        for unit in units:
            if (statistics := work.read_partial(unit)) is None:
                missing.append(unit)
            else:
                yield statistics
    if missing:
        raise DamagedWorkError(
            Cause.STAGE_OUT_OF_ORDER,
            f"{len(missing)} of {len(units)} units have no result, or a damaged one, such as "
            f"{work.partial_uri(missing[0])}: run `quantcal calibrate`",
        )


def _as_json(document: object) -> bytes:
    return f"{json.dumps(document, indent=2, allow_nan=False)}\n".encode()
