"""What the report shows of a calibration, read from a folder that we or AngelSlim wrote."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
from pydantic import Field

from quantcal_api.base import ApiModel
from quantcal_api.spec import KvSearch
from quantcal_worker.report.kv_errors import KvErrors, kv_errors
from quantcal_worker.statistics import codec, names
from quantcal_worker.statistics.manifest import Manifest
from quantcal_worker.statistics.observation import Kind, Statistics
from quantcal_worker.storage import Folder

# A new token exceeds the range of n others about once in n + 1 times.
FEW_TOKENS = 100

_IN_LAYER = re.compile(r"(.*?\.(\d+))\.(.+)")


class Layer(ApiModel):
    name: str
    """Such as model.layers.3."""
    number: int
    draft: bool
    """Whether it is an MTP layer."""
    peaks: dict[str, float]
    """The largest magnitude of each module's input, and of K and V, by the name in the layer."""
    expert_tokens: list[int] = Field(default_factory=list)
    """The tokens routed to each expert. Empty for a dense layer, and in AngelSlim's statistics."""


class Starved(ApiModel):
    fewer_than: int = FEW_TOKENS
    unrouted: int
    """The experts that no token reached."""
    scarce: int
    """The experts that some reached, but fewer than `fewer_than`."""


class CalibrationFigures(ApiModel):
    uri: str
    samples: int | None = None
    """None if AngelSlim wrote the folder, as is `tokens`."""
    tokens: int | None = None
    layers: list[Layer] = Field(default_factory=list)
    """In the model's order, with the MTP layers last."""
    starved: Starved | None = None
    kv: KvErrors | None = None


def read_figures(folder: Folder, search: KvSearch | None) -> CalibrationFigures:
    """Unlike `Ranges.load`, this checks no hash, which would read gigabytes of channels."""
    present: Collection[str] = folder.files()
    manifest, statistics = None, Statistics()
    if names.MANIFEST in present:
        manifest = Manifest.model_validate_json(folder.read(names.MANIFEST))
        present = manifest.files
    if manifest and names.STATISTICS in present:
        statistics = codec.decode_without_channels(partial(folder.read_range, names.STATISTICS))

    def read(file: str) -> dict[str, Any]:
        return json.loads(folder.read(file)) if file in present else {}

    main = read(names.ACTIVATIONS) | read(names.EXPERTS)
    draft = read(names.DRAFT_ACTIVATIONS) | read(names.DRAFT_EXPERTS)
    ranges = main | {names.DRAFT + key: seen for key, seen in draft.items()}
    layers = _layers(dict(_peaks(ranges, ours=manifest is not None)), statistics)
    per_head = any(isinstance(seen["max"], list) for seen in main.values())
    chosen = read(names.MULTIPLIERS_PER_HEAD) or {
        site: [multiplier] for site, multiplier in read(names.MULTIPLIERS).items()
    }
    return CalibrationFigures(
        uri=folder.uri,
        samples=manifest.samples if manifest else None,
        tokens=manifest.tokens if manifest else None,
        layers=layers,
        starved=_starved([count for layer in layers for count in layer.expert_tokens]),
        kv=kv_errors(statistics, search or KvSearch(), chosen, per_head=per_head),
    )


def _peaks(ranges: dict[str, Any], *, ours: bool) -> Iterator[tuple[str, float]]:
    for site, seen in ranges.items():
        ends = np.abs(np.array([seen["min"], seen["max"]], float))
        # For a site that saw no token, AngelSlim writes infinities, or 1 for both ends.
        placeholder = not ours and seen["min"] == seen["max"] and (ends == 1).all()
        if not placeholder and len(finite := ends[np.isfinite(ends)]):
            yield site, float(finite.max())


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
    """Its layer, as a key to sort by, and its module there. A layer's experts are one module."""
    key = names.module_key(site)
    if expert := names.split_expert(key):
        key = expert[0]
    if not (found := _IN_LAYER.fullmatch(key)):
        return None
    return (site.startswith(names.DRAFT), int(found[2]), found[1]), found[3]


def _starved(tokens: list[int]) -> Starved | None:
    scarce = sum(0 < count < FEW_TOKENS for count in tokens)
    return Starved(unrouted=tokens.count(0), scarce=scarce) if tokens else None
