"""Runs one of verification's tasks on a Ray cluster, on devices that it then gives back."""

from contextlib import closing

from quantcal_api.outcome import Cause
from quantcal_worker.errors import StageError
from quantcal_worker.ranks.actor import RayMeasurer
from quantcal_worker.ranks.crew import RayCrew
from quantcal_worker.verification.task import Task


def measure_on_ray(task: Task, wait_for_nodes: int) -> None:
    replica = task.spec.parallelism.changed(data_parallel=1, tensor_parallel=task.tensor_parallel)
    device = task.planned.baseline.device
    with closing(RayCrew(RayMeasurer, (task,), replica, device, wait_for_nodes)) as crew:
        if loss := crew.next_report().loss:
            cause = Cause.OUT_OF_MEMORY if loss.out_of_memory else Cause.WORKER_FAULT
            raise StageError(cause, f"the engine of the {task.subject} was lost: {loss.why}")
