"""Sums up a calibration for the report, from a folder that quantcal or AngelSlim wrote."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
from pydantic import Field

from quantcal_api.base import ApiModel
from quantcal_api.spec import KvSearch
from quantcal_worker.model.names import DRAFT, module_key, site_of, split_layer
from quantcal_worker.report.kv_errors import KvErrors, kv_errors
from quantcal_worker.statistics import file_names
from quantcal_worker.statistics.channel_file import read_without_channels
from quantcal_worker.statistics.observation import Kind, Statistics
from quantcal_worker.statistics.ranges import read_amax, read_manifest, read_multipliers
from quantcal_worker.storage import Folder

# A new token exceeds the range of n others about once in n + 1 times.
FEW_TOKENS = 100

_SITE_PREFIXES = {
    file_names.ACTIVATIONS: "",
    file_names.EXPERTS: "",
    file_names.DRAFT_ACTIVATIONS: DRAFT,
    file_names.DRAFT_EXPERTS: DRAFT,
}


class Layer(ApiModel):
    name: str
    """A name such as model.layers.3."""
    number: int
    draft: bool
    """Whether the layer is an MTP layer."""
    peaks: dict[str, float]
    """The largest magnitude of each module's input, and of K and V, by the name in the layer."""
    expert_tokens: list[int] = Field(default_factory=list)
    """The tokens routed to each expert. Empty for a dense layer, and in AngelSlim's statistics."""


class Starved(ApiModel):
    fewer_than: int = FEW_TOKENS
    unrouted: int
    """The number of experts that no token reached."""
    scarce: int
    """The number of experts that got some tokens, but fewer than `fewer_than`."""


class CalibrationFigures(ApiModel):
    uri: str
    samples: int | None = None
    """The number of samples. This and `tokens` are None if AngelSlim wrote the folder."""
    tokens: int | None = None
    layers: list[Layer] = Field(default_factory=list)
    """The layers in the model's order, with the MTP layers last."""
    starved: Starved | None = None
    kv: KvErrors | None = None


def read_figures(folder: Folder, search: KvSearch | None) -> CalibrationFigures:
    """Reads neither the channel statistics nor any hash, since those may take gigabytes."""
    manifest, statistics = read_manifest(folder), Statistics()
    present: Collection[str] = manifest.files if manifest else folder.files()
    if manifest and file_names.STATISTICS in present:
        statistics = read_without_channels(folder)
    amax = {
        prefix + site: seen
        for file, prefix in _SITE_PREFIXES.items()
        if file in present
        for site, seen in read_amax(folder, file, manifest).items()
        if seen is not None
    }
    layers = _layers({site: float(np.max(seen)) for site, seen in amax.items()}, statistics)
    per_head = any(isinstance(seen, list) for seen in amax.values())
    chosen = read_multipliers(folder, present)
    return CalibrationFigures(
        uri=folder.uri,
        samples=manifest.samples if manifest else None,
        tokens=manifest.tokens if manifest else None,
        layers=layers,
        starved=_starved([count for layer in layers for count in layer.expert_tokens]),
        kv=kv_errors(statistics, search or KvSearch(), chosen, per_head=per_head),
    )


def _layers(peaks: dict[str, float], statistics: Statistics) -> list[Layer]:
    modules = defaultdict[tuple[bool, int, str], dict[str, float]](dict)
    for site, peak in peaks.items():
        if place := _place(site):
            layer, module = place
            modules[layer][module] = max(peak, modules[layer].get(module, 0))
    tokens = {
        place[0]: seen.tokens.tolist()
        for site, seen in statistics.items()
        if seen.site.kind is Kind.EXPERTS and (place := _place(site))
    }
    return [
        Layer(
            name=name,
            number=number,
            draft=draft,
            peaks=seen,
            expert_tokens=tokens.get((draft, number, name), []),
        )
        for (draft, number, name), seen in sorted(modules.items())
    ]


def _place(site: str) -> tuple[tuple[bool, int, str], str] | None:
    """Returns the site's layer as a sort key, and its module there. All experts are one module."""
    if (parts := split_layer(site_of(module_key(site)))) is None:
        return None
    layer, number, module = parts
    return (site.startswith(DRAFT), number, layer), module


def _starved(tokens: list[int]) -> Starved | None:
    scarce = sum(0 < count < FEW_TOKENS for count in tokens)
    return Starved(unrouted=tokens.count(0), scarce=scarce) if tokens else None
