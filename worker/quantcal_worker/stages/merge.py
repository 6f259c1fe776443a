"""The merge stage merges the units' partial results, and writes the calibration's artifacts."""

from quantcal_api.spec import Spec
from quantcal_api.stages import Stage
from quantcal_worker.calibration.merging import discard_if_damaged, merge_partials, write_artifacts
from quantcal_worker.common import progress
from quantcal_worker.report.assemble import assemble
from quantcal_worker.stages.publish import publish
from quantcal_worker.workspace.context import JobContext


def merge(spec: Spec) -> None:
    job = JobContext.open(spec)
    if job.workspace.is_merged(job.plan) and not discard_if_damaged(job):
        progress.say("The artifacts are already stored")
    else:
        with job.work.usage.metered(Stage.MERGE, gpus=0):
            write_artifacts(job, merge_partials(job))
    if spec.quantization is None:
        publish(job, assemble(job))
