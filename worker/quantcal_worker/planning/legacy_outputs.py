"""Recognizes what format version 1 stored, which knew a model by its files' sizes and versions.

Such results keep their fingerprint, their recipe and their units. The first job that recognizes
them adds today's ID to their locks as an alias, and from then on they are known by content.
"""

from quantcal_api.spec import Spec
from quantcal_worker.common.digests import digest
from quantcal_worker.model.identity import identity_in_format_1
from quantcal_worker.model.source import SourceModel
from quantcal_worker.plan.types import Plan, RunId, Unit
from quantcal_worker.planning.units import cut_into_units, with_moments
from quantcal_worker.statistics.file_names import MANIFEST
from quantcal_worker.statistics.manifest import Manifest
from quantcal_worker.workspace.workspace import Workspace


def recognize(plan: Plan, spec: Spec, source: SourceModel, workspace: Workspace) -> Plan:
    """Returns the plan under the names that its results already have in the output."""
    today = RunId(fingerprint=plan.fingerprint, recipe=plan.recipe)
    released = plan.replace(units=_units_of_format_1(plan))
    old = released.fingerprint_for(identity_in_format_1(source))
    for lock in (lock for kind in workspace.outputs for lock in workspace.dirs[kind].locks):
        if lock.alias and lock.alias.fingerprint == today.fingerprint:
            old = lock.fingerprint
            break
        is_candidate = (lock.format_version, lock.fingerprint) == (1, old)
        if is_candidate and _has_same_signature(plan, old, workspace):
            break
    else:
        return plan
    plan = released.replace(fingerprint=old, alias=today)
    model_lock = workspace.dirs["model"].live.read_lock()
    if spec.quantization and model_lock and model_lock.fingerprint == old:
        files = {name: (file.size, file.version) for name, file in source.non_weight_files.items()}
        recipe = digest(spec.calibration, spec.quantization.replace(parallelism=1), files)
        is_untouched = model_lock.format_version == 1 and not spec.output.copy_files
        if model_lock.alias == today or (is_untouched and model_lock.recipe == recipe):
            return plan.replace(recipe=model_lock.recipe)
    return plan


def _units_of_format_1(plan: Plan) -> list[Unit]:
    """Its long units always had four batches, and took the channels' products of every token."""
    if not plan.units:
        return []
    lengths = [length for unit in plan.units for length in unit.lengths]
    searched = sum(len(unit.lengths) for unit in plan.units if unit.histograms)
    units = cut_into_units(lengths, plan.engine.max_batched_tokens, searched, unit_batches=4)
    return with_moments(units, within=2**17) if plan.engine.observe_channels else units


def _has_same_signature(plan: Plan, fingerprint: str, workspace: Workspace) -> bool:
    """Compares the stored signature too, since two models may share their sizes and versions."""
    if plan.reused:  # The manifest in calibration.from has been compared.
        return True
    manifest = workspace.dirs["calibration"].live.folder.read_model(MANIFEST, Manifest)
    stored = manifest if manifest and manifest.fingerprint == fingerprint else None
    signed = stored or workspace.work(fingerprint).read_plan(plan.request)
    return signed is not None and signed.model_signature == plan.model_signature
