"""Derives input and KV scales from the calibrated ranges. No scale has a default."""

import torch

from quantcal_api.outcome import Cause
from quantcal_api.schemes import QuantDType, QuantizationArgs
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.names import cache_site, module_key, site_of
from quantcal_worker.statistics.observation import largest
from quantcal_worker.statistics.ranges import Ranges, tuned_scale_key


def input_amax(ranges: Ranges, module: str) -> float:
    """Returns the largest magnitude that entered a fused module."""
    # AngelSlim lists single experts only when it is asked to.
    own = module_key(module)
    return largest(_amax(ranges, own if own in ranges.amax else site_of(module)))


def static_amax(ranges: Ranges, module: str, args: QuantizationArgs) -> float:
    """Returns the magnitude that a static input's scale must cover."""
    # Most NVFP4 kernels have one global scale for all of a layer's experts.
    return input_amax(ranges, site_of(module) if args.strategy == "tensor_group" else module)


def kv_scale(ranges: Ranges, attention: str, side: str, *, per_head: bool) -> torch.Tensor:
    """Returns a tensor of shape [1], or [heads, 1, 1]. A searched scale wins over the range's."""
    site = cache_site(attention, side)
    amax = _amax(ranges, site)
    if per_head and not isinstance(amax, list):
        raise StageError(Cause.COUNT_MISMATCH, f"{site} has one range, not one a head")
    heads: dict[int | None, float] = (
        dict(enumerate(amax)) if isinstance(amax, list) else {None: amax}
    )
    scales = [
        ranges.tuned_scales.get(tuned_scale_key(site, head), peak / QuantDType.FP8.max)
        for head, peak in heads.items()
    ]
    # Loaders divide by a scale, so that of a cache of zeros cannot be zero.
    if per_head:
        return torch.tensor([scale or 1.0 for scale in scales], dtype=torch.float32).view(-1, 1, 1)
    return torch.tensor([max(scales) or 1.0], dtype=torch.float32)


def _amax(ranges: Ranges, site: str) -> float | list[float]:
    if site not in ranges.amax:
        raise StageError(Cause.COUNT_MISMATCH, f"the artifacts hold no range for {site}")
    return ranges.amax[site]
