"""Where a verification's tasks run: in this process, or on a Ray cluster."""

from contextlib import ExitStack

from quantcal_api.status import Stage
from quantcal_worker import progress
from quantcal_worker.engine.devices import check_gpus_here
from quantcal_worker.output.workspace import Workspace
from quantcal_worker.ranks.cluster import joined_cluster
from quantcal_worker.verification.measurer import Measurer
from quantcal_worker.verification.task import Task


class Engines(ExitStack):
    """No GPU is looked for, and no cluster joined, until a task has to run."""

    def __init__(self, recipe: str, ray_address: str | None, wait_for_nodes: int) -> None:
        super().__init__()
        self._recipe, self._address, self._wait_for_nodes = recipe, ray_address, wait_for_nodes
        self._joined = False

    def run(self, task: Task) -> None:
        device, replica = task.planned.baseline.device, task.spec.verification_parallelism
        if not self._address:
            check_gpus_here(device, replica)
        elif not self._joined:
            self.enter_context(joined_cluster(self._address))
            self._joined = True
        doing = "Timing" if task.serving else "Loading"
        progress.say(f"{doing} the {task.subject} in vLLM on {device}, TP={task.tensor_parallel}")
        usage = Workspace(task.spec).work(task.plan.fingerprint).usage
        gpus = replica.tensor_parallel if device == "cuda" else 0
        with usage.metered(Stage.VERIFY, gpus, self._recipe):
            if self._address:
                from quantcal_worker.ranks.measuring import measure_on_ray

                measure_on_ray(task, self._wait_for_nodes)
            else:
                Measurer(task).measure()
