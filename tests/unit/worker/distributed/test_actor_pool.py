"""The node's memory and the GPU's have errors of the same name, and opposite remedies."""

import pytest
import torch
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayTaskError

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.distributed.actor_pool import read_failure
from quantcal_worker.engine.failures import explained_run

ON_THE_GPU = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
ON_THE_NODE = OutOfMemoryError(
    "1 worker(s) were killed due to the node running low on memory. It is out of memory."
)


def from_vllm(error):
    with pytest.raises(StageError) as caught, explained_run():
        raise error
    return RayTaskError("run", "", caught.value)


@pytest.mark.parametrize(("starting", "ran_before"), [(True, False), (False, True)])
def test_a_gpu_out_of_memory_is_final(starting, ran_before):
    error = read_failure(from_vllm(ON_THE_GPU), starting=starting, ran_before=ran_before)
    assert error.cause is Cause.OUT_OF_GPU_MEMORY


def test_a_full_gpu_is_not_blamed_on_settings_that_have_worked():
    failure = read_failure(from_vllm(ON_THE_GPU), starting=True, ran_before=True)
    assert (failure.cannot_start, failure.out_of_memory) == (True, False)


def test_rays_memory_monitor_fails_a_rank_whether_it_kills_it_or_one_of_its_workers():
    for error in (ON_THE_NODE, from_vllm(ON_THE_NODE)):
        failure = read_failure(error, starting=True, ran_before=False)
        assert (failure.cannot_start, failure.out_of_memory) == (False, True)


def test_only_the_rank_itself_can_say_that_it_cannot_start():
    assert read_failure(from_vllm(OSError()), starting=True, ran_before=False).cannot_start
    assert not read_failure(ActorDiedError(), starting=True, ran_before=False).cannot_start
