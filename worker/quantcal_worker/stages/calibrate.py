"""The calibrate stage runs each unit that has no stored result yet through the model.

While its replicas hold the source, they also measure it for verification and the search.
"""

from quantcal_api.spec import Spec
from quantcal_api.stages import Stage
from quantcal_worker.calibration.rank import Rank
from quantcal_worker.calibration.runner import run_in_process, run_on_ray, track_progress
from quantcal_worker.calibration.units import AnyUnit
from quantcal_worker.common import progress
from quantcal_worker.engine.devices import check_gpus_here
from quantcal_worker.verification.source_units import search_tokens_left, units_for_calibration
from quantcal_worker.workspace.context import JobContext


def calibrate(
    spec: Spec,
    ray_address: str | None = None,
    wait_for_nodes: int = 0,
    progress_port: int | None = None,
) -> None:
    job = JobContext.open(spec)
    uncalibrated = job.workspace.uncalibrated(job.plan)
    if not (uncalibrated or search_tokens_left(job)):
        # If only verification's units are left, its one replica runs them more cheaply.
        progress.say("Calibration is already stored")
        return

    units: list[AnyUnit] = [*uncalibrated, *units_for_calibration(job)]
    device = job.plan.engine.device
    if not ray_address:
        check_gpus_here(device, spec.parallelism)
    dp, tp = spec.parallelism.data_parallel, spec.parallelism.tensor_parallel
    gpus = dp * tp if device == "cuda" else 0
    progress.say(f"Starting vLLM on {device}, DP={dp} x TP={tp}")
    with (
        track_progress(job.plan, units, progress_port) as meter,
        job.work.usage.metered(Stage.CALIBRATE, gpus, busy_seconds=lambda: meter.busy_seconds / dp),
    ):
        if ray_address or dp > 1:
            run_on_ray(Rank, job, units, meter, ray_address, wait_for_nodes)
        else:
            run_in_process(Rank(job), units, meter)
