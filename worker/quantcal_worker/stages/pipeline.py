"""Runs every stage of a job in order, from one machine. This is `quantcal run`."""

from collections import deque
from collections.abc import Callable
from functools import partial

from quantcal_api.spec import Spec
from quantcal_api.stages import Stage, runs_model, stages_of
from quantcal_worker.common import progress
from quantcal_worker.common.damage import DamagedWorkError
from quantcal_worker.engine.devices import (
    check_driver_here,
    check_gpus_here,
    gpu_memory_here,
    has_usable_gpu,
    resolve_device,
)
from quantcal_worker.plan.types import Device
from quantcal_worker.stages.calibrate import calibrate
from quantcal_worker.stages.merge import merge
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.stages.quantize import quantize
from quantcal_worker.stages.search import NextRoundError, search
from quantcal_worker.stages.verify import verify


def run(spec: Spec, ray_address: str | None = None) -> None:
    if not ray_address:
        check_driver_here(spec.engine.device)
        if runs_model(spec):
            spec = _fit_to_this_machine(spec)
    try:
        _run_stages(spec, ray_address)
    except DamagedWorkError as error:
        # An earlier stage makes the damaged file again, and every other result is stored.
        progress.warn(f"{error}. Going back to make it again")
        _run_stages(spec, ray_address)


def _run_stages(spec: Spec, ray_address: str | None) -> None:
    # The quantize stage runs here, whatever GPUs a cluster has.
    quantizer: Device | None = "cpu" if ray_address and not has_usable_gpu() else None
    runners: dict[Stage, Callable[[], object]] = {
        Stage.PREPARE: partial(
            prepare, spec, engines_are_local=not ray_address, quantizer=quantizer
        ),
        Stage.CALIBRATE: partial(calibrate, spec, ray_address),
        Stage.MERGE: partial(merge, spec),
        Stage.SEARCH: partial(search, spec, ray_address),
        Stage.QUANTIZE: partial(quantize, spec, gpu_is_optional=bool(ray_address)),
        Stage.VERIFY: partial(verify, spec, ray_address),
    }
    stages = deque(stages_of(spec))
    while stages:
        try:
            runners[stages.popleft()]()
        except NextRoundError:
            stages += [Stage.QUANTIZE, Stage.VERIFY]


def _fit_to_this_machine(spec: Spec) -> Spec:
    """Checks that this machine has the job's GPUs, and adds their memory to the spec.

    It runs before `prepare`, so that a job that cannot run here overwrites nothing.
    """
    device = resolve_device(spec.engine.device)
    if spec.calibrates:
        check_gpus_here(device, spec.parallelism)
    if spec.verifies:
        check_gpus_here(device, spec.verification_parallelism)
    if device == "cpu":
        return spec
    return spec.replace(parallelism=spec.parallelism.replace(gpu_memory=gpu_memory_here()))
