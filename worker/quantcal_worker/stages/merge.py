"""Merges the units' results, one at a time, and writes the artifacts."""

import json
from functools import reduce

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_api.status import Stage
from quantcal_worker import progress
from quantcal_worker.errors import StageError
from quantcal_worker.output.workspace import Workspace
from quantcal_worker.planning.plan import Plan
from quantcal_worker.report.assemble import assemble
from quantcal_worker.report.files import write_report
from quantcal_worker.statistics import codec, names, observation
from quantcal_worker.statistics.artifacts import build_artifacts, unrouted_experts
from quantcal_worker.statistics.manifest import build_manifest


def merge(spec: Spec) -> None:
    workspace = Workspace(spec)
    plan = workspace.load_plan()
    if workspace.is_merged():
        progress.say("The artifacts are already stored")
    else:
        with workspace.work(plan.fingerprint).usage.metered(Stage.MERGE, gpus=0):
            _merge(spec, workspace, plan)
    if spec.quantization is None:
        write_report(spec, assemble(spec, plan))


def _merge(spec: Spec, workspace: Workspace, plan: Plan) -> None:
    work = workspace.work(plan.fingerprint)
    if missing := work.unfinished(plan.units):
        raise StageError(
            Cause.STAGE_OUT_OF_ORDER,
            f"{len(missing)} of {len(plan.units)} units have no result: run `quantcal calibrate`",
        )

    progress.say(f"Merging {progress.counted(len(plan.units), 'unit')}")
    statistics = reduce(observation.merge, map(work.read_partial, plan.units))
    if unrouted := unrouted_experts(statistics):
        progress.warn(
            f"no token reached {len(unrouted)} of the experts, such as {unrouted[0]}. They take "
            "their layer's range; more varied samples would measure them"
        )
    artifacts = build_artifacts(statistics, spec.calibration.kv_cache)
    files = {name: _as_json(artifact) for name, artifact in artifacts.items()}
    files[names.STATISTICS] = codec.encode(statistics)
    files[names.MANIFEST] = _as_json(build_manifest(plan, statistics, files).model_dump())

    for name, content in files.items():
        workspace.calibration.check_held(workspace.calibration_claim(plan))
        workspace.calibration.folder.write(name, content)


def _as_json(document: object) -> bytes:
    return f"{json.dumps(document, indent=2, allow_nan=False)}\n".encode()
