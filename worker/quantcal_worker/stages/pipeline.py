"""Every stage in order, from one machine."""

from quantcal_api.spec import Spec
from quantcal_worker.engine.environment import check_gpus_here, resolve_device
from quantcal_worker.stages.calibrate import calibrate
from quantcal_worker.stages.merge import merge
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.stages.quantize import quantize
from quantcal_worker.stages.verify import verify


def run(spec: Spec, ray_address: str | None = None) -> None:
    calibrates = not spec.calibration.from_
    if not ray_address:  # Before anything is claimed or overwritten.
        needs = [spec.parallelism] * calibrates + [spec.verification_parallelism] * spec.verifies
        for parallelism in needs:
            check_gpus_here(resolve_device(spec.engine.device), parallelism)
    prepare(spec)
    if calibrates:
        calibrate(spec, ray_address)
        merge(spec)
    if spec.quantization:
        quantize(spec)
    if spec.verifies:
        verify(spec, ray_address)
