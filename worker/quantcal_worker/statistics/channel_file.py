"""Reads parts of statistics.safetensors, such as one site's channels, without loading the rest."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.names import DRAFT, module_key
from quantcal_worker.statistics import codec
from quantcal_worker.statistics.file_names import STATISTICS
from quantcal_worker.statistics.observation import Statistics
from quantcal_worker.storage import Folder
from quantcal_worker.storage.array_file import Array, read_array
from quantcal_worker.storage.safetensors import StoredTensor, parse_header


@dataclass(frozen=True)
class ChannelStats:
    """The statistics of all K input channels of a site, joined across tensor-parallel ranks."""

    amax: NDArray[np.float32] | None
    """[K], the largest magnitude over every token. None for the experts' down_proj."""
    mean_square: NDArray[np.float32]
    """[slots, K], the mean square, or zero where no token came. The slots are the experts for
    their down_proj. Any other site has one."""
    tokens: NDArray[np.int64]
    """[slots], the tokens behind `mean_square`."""
    hessian_blocks: NDArray[np.float32] | None
    """[K // b, b, b], the mean of x x^T. None for the experts' down_proj. Correlations are stored
    in 16 bits, so a block must be damped before it is factored."""


class ChannelFile:
    """Reads channel statistics by site, as `module_key` spells it. It is thread-safe."""

    def __init__(self, folder: Folder | None) -> None:
        self._folder = folder
        sites = codec.by_site(_header(folder)[0] if folder else {})
        # Where a draft's key repeats the main model's, the checkpoint means the main model's.
        drafts_first = sorted(sites, key=lambda site: not site.startswith(DRAFT))
        self._sites = {
            module_key(site): sites[site] for site in drafts_first if "squares" in sites[site]
        }

    def __contains__(self, site: str) -> bool:
        return site in self._sites

    def read(self, site: str) -> ChannelStats:
        assert self._folder, "with no folder there are no sites"
        fields = _read_arrays(self._folder, self._sites[site])
        hessian = codec.hessian_from(fields)
        return ChannelStats(
            fields.get(codec.AMAX), hessian.mean_squares(), hessian.tokens, hessian.mean_blocks()
        )


def read_without_channels(folder: Folder) -> Statistics:
    """Reads the ranges, counts and histograms. The channels are nearly all of a large file."""
    tensors, metadata = _header(folder)
    shared = codec.by_site(tensors)[""]
    return codec.from_arrays(_read_arrays(folder, shared), metadata) if shared else {}


def _read_arrays(folder: Folder, tensors: dict[str, StoredTensor]) -> dict[str, Array]:
    return {field: read_array(folder.read_range, tensor) for field, tensor in tensors.items()}


def _header(folder: Folder) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    if not (file := folder.files().get(STATISTICS)):
        return {}, {}
    try:
        return parse_header(folder.read_range, STATISTICS, file.size)
    except ValueError as error:
        raise StageError(Cause.INVALID_SPEC, f"{folder.uri}/{STATISTICS} {error}") from error
