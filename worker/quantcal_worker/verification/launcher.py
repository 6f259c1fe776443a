"""Starts verification's engines, in this process or on a Ray cluster."""

from contextlib import ExitStack, closing
from functools import partial

from quantcal_api.outcome import Cause
from quantcal_worker.common import progress
from quantcal_worker.common.errors import StageError
from quantcal_worker.distributed.cluster import joined_cluster
from quantcal_worker.engine.devices import check_gpus_here
from quantcal_worker.storage.mounts import remove_checkpoint_copy
from quantcal_worker.verification.eval_run import EvalRun
from quantcal_worker.verification.evaluator import Evaluator


class Launcher(ExitStack):
    """A launcher looks for no GPU and joins no cluster until an engine has to start."""

    def __init__(self, ray_address: str | None, wait_for_nodes: int) -> None:
        super().__init__()
        self._address, self._wait_for_nodes = ray_address, wait_for_nodes
        self._joined = self._has_copies = self._progressed = False

    def launch(self, run: EvalRun) -> None:
        """Starts an engine, and returns once its results are in the cache."""
        job, device = run.job, run.planned.baseline.device
        replica = job.spec.verification_parallelism
        if not self._address:
            check_gpus_here(device, replica)
        elif not self._joined:
            self.enter_context(joined_cluster(self._address))
            self._joined = True
        if run.subject == "checkpoint" and not self._has_copies:
            self.callback(self._remove_copies, run.copy_key)
            self._has_copies = True
        progress.say(
            f"{run.mode.label} the {run.subject} in vLLM on {device}, TP={run.tensor_parallel}"
        )
        if not self._address:
            Evaluator(run).measure()
            return
        try:
            _measure_on_ray(run, self._wait_for_nodes)
        except StageError as error:
            error.progressed = self._progressed
            raise
        self._progressed = True  # Each run stores its results, so a retry skips it.

    def _remove_copies(self, key: str) -> None:
        if self._address:
            from quantcal_worker.distributed.nodes import on_each_node

            on_each_node(partial(remove_checkpoint_copy, key))
        else:
            remove_checkpoint_copy(key)


def _measure_on_ray(run: EvalRun, wait_for_nodes: int) -> None:
    from quantcal_worker.distributed.actor_pool import RayActorPool

    replica = run.job.spec.parallelism.replace(data_parallel=1, tensor_parallel=run.tensor_parallel)
    device = run.planned.baseline.device
    # An evaluator does all its work as it starts, so its first event means that it has finished.
    with closing(RayActorPool(Evaluator, (run,), replica, device, wait_for_nodes)) as pool:
        if failure := pool.next_event().failure:
            cause = Cause.OUT_OF_MEMORY if failure.out_of_memory else Cause.WORKER_FAULT
            raise StageError(cause, f"the engine of the {run.subject} was lost: {failure.reason}")
