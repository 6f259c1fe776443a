"""Verifies a checkpoint: first its files, and then whatever has no stored result, in engines."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Final

from quantcal_api.outcome import Cause, ExitCode, Failure
from quantcal_worker.checkpoint.model_folder import ModelFolder
from quantcal_worker.common import progress
from quantcal_worker.common.damage import DamagedWorkError
from quantcal_worker.common.digests import digest
from quantcal_worker.common.errors import StageError
from quantcal_worker.engine.failures import LoadError, NoKernelError
from quantcal_worker.engine.gpu_capability import UnfitGpuError, unservable_message
from quantcal_worker.model.config import CARD, CONFIG
from quantcal_worker.model.hashes import Stamp
from quantcal_worker.quantization.layout import PUBLISHED_LAST
from quantcal_worker.statistics.ranges import Ranges
from quantcal_worker.verification.audit import audit, damage_failure, file_hashes
from quantcal_worker.verification.eval_run import EvalRun
from quantcal_worker.verification.launcher import Launcher
from quantcal_worker.verification.result import VerificationResult, gather_results
from quantcal_worker.verification.source_units import missing_units
from quantcal_worker.workspace.context import JobContext

_CHANGED: Final = "the checkpoint changed while it was being verified"
_MISSING_SCALE: Final = re.compile(
    r"(not initialized from checkpoint: .|or parameter named )'[\w.]*scale"
)


def verify_checkpoint(
    job: JobContext, model: ModelFolder, launcher: Launcher
) -> VerificationResult:
    lock, before = model.require_lock(), _stamps(model)
    names, config = [n for n in lock.files if n not in PUBLISHED_LAST], {CONFIG: model.config_hash}
    # A checkpoint of format version 1 has no hashes. Its side files are still the source's.
    copied = model.layout.copies
    written = {n: job.plan.source_files[copied[n]].sha256 for n in copied if n in names}
    written |= {name: lock.hashes[name] for name in names if name in lock.hashes}
    run = _first_run(job, written | config, digest(model.folder.uri, before)[:32])
    _, pending = gather_results(run)
    if pending and all(name in written and name in before for name in names):
        # The engine's machine hashes each file while the engine starts, so that no GPU waits.
        with suppress(DamagedWorkError):
            result = _audit_and_evaluate(run, model, [], launcher)
            passed_audit = bool(result.hashes)
            if passed_audit and before == _stamps(model):
                return result
    # Nothing is left to measure, or something is wrong and only the hashes can tell what.
    found = file_hashes(model.folder, names)
    damaged = [n for n in names if n not in found or found[n] != written.get(n, found[n])]
    result = _audit_and_evaluate(replace(run, hashes=found | config), model, damaged, launcher)
    if before != _stamps(model):
        raise StageError(Cause.STORAGE_FAULT, _CHANGED)
    return result


def needs_engines(job: JobContext, model: ModelFolder) -> bool:
    """Trusts the recorded hashes, since a file that differs from its hash fails with no engine."""
    hashes = {name: each for name, each in model.require_lock().hashes.items() if name != CARD}
    _, pending = gather_results(_first_run(job, hashes))
    return bool(pending or model.unwritten())


def _first_run(job: JobContext, hashes: dict[str, str], copy_key: str = "") -> EvalRun:
    assert job.plan.verification
    return EvalRun(job, {}, hashes, copy_key, emulated=job.plan.verification.emulated)


def _stamps(model: ModelFolder) -> dict[str, Stamp]:
    present, names = model.folder.files(recursive=True), model.require_lock().files
    return {name: Stamp.of(present[name]) for name in names if name in present and name != CARD}


def _audit_and_evaluate(
    run: EvalRun, model: ModelFolder, damaged: list[str], launcher: Launcher
) -> VerificationResult:
    ranges = Ranges.load(run.job.workspace.statistics(run.job.plan))
    try:
        scales = audit(model, ranges)
    except StageError as error:
        if error.cause.exit_code is not ExitCode.REJECTED:
            raise
        return VerificationResult([error.failure], damaged=damaged)
    if damaged:
        return VerificationResult([damage_failure(model.folder, damaged)], damaged=damaged)
    try:
        result = _evaluate(replace(run, scales=scales), launcher)
    except UnfitGpuError as error:
        result = VerificationResult([error.failure])
    return replace(result, hashes=run.hashes)


def _evaluate(first: EvalRun, launcher: Launcher) -> VerificationResult:
    result, pending = gather_results(first)
    while run := pending:
        if missing_units(run):
            launcher.launch(replace(run, subject="source", emulated=None))
        has_loaded = result.run is not None
        if has_loaded:  # Then an error in loading the checkpoint again is no verdict on it.
            launcher.launch(run)
        elif failure := _serve_or_emulate(run, launcher):
            return VerificationResult([failure])
        result, pending = gather_results(first)
        if pending and pending.mode == run.mode:
            raise StageError(Cause.STORAGE_FAULT, _CHANGED)
    return result


def _serve_or_emulate(run: EvalRun, launcher: Launcher) -> Failure | None:
    """Launches the checkpoint's first engine, and returns a failure if vLLM refuses to load it."""
    try:
        launcher.launch(run)
        return None
    except LoadError as error:
        # Only the text is kept, because the traceback holds what the engine had loaded.
        message, lacks_kernel = error.message, isinstance(error, NoKernelError)
    if lacks_kernel and not run.emulated:
        if not run.job.spec.verification.allow_emulation:
            return Failure(cause=Cause.NOT_SERVABLE, message=unservable_message(message))
        progress.warn(f"{message}. The checkpoint is emulated instead, and is not served")
        return _serve_or_emulate(replace(run, emulated=message), launcher)
    cause = Cause.SCALE_NOT_LOADED if _MISSING_SCALE.search(message) else Cause.NOT_SERVABLE
    return Failure(cause=cause, message=message)
