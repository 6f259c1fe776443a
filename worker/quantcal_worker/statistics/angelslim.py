"""Handles the placeholders and the missing ranges in statistics that AngelSlim wrote.

AngelSlim's JSON lists sites that saw no token. Where a wider range is known, they take that range.
"""

from collections.abc import Iterable

from quantcal_worker.model.names import split_expert
from quantcal_worker.statistics.observation import AmaxBySite, largest


def is_placeholder(lows: list[float], highs: list[float]) -> bool:
    """Returns whether this is the range, 1 to 1, that AngelSlim gives an expert with no token."""
    return {*lows, *highs} == {1}


def fill_gaps(measured: AmaxBySite, listed: Iterable[str]) -> tuple[AmaxBySite, list[str]]:
    """Returns the magnitudes with their gaps filled, and notes for the user on each kind of gap.

    `listed` holds every key in the files, including those of sites that saw no token.
    """
    amax, notes = dict(measured), []
    layer_of = {key: expert[0] for key in listed if (expert := split_expert(key))}
    for key, layer in layer_of.items():
        if key in measured and layer not in measured:
            amax[layer] = max(largest(amax.get(layer, 0)), largest(measured[key]))

    if unrouted := [key for key, layer in layer_of.items() if key not in amax and layer in amax]:
        amax |= {key: amax[layer_of[key]] for key in unrouted}
        experts = sorted({key.rpartition(".")[0] for key in unrouted})
        notes.append(
            f"no token reached {len(experts)} of the experts, such as {experts[0]}. They take "
            "their layer's range"
        )

    # AngelSlim keeps one range for the draft model's K, and one for V, whatever the granularity.
    heads = next((len(value) for value in amax.values() if isinstance(value, list)), None)
    per_tensor = [key for key in amax if key.endswith("_cache") and not isinstance(amax[key], list)]
    if heads and per_tensor:
        amax |= {key: [largest(amax[key])] * heads for key in per_tensor}
        notes.append(f"{per_tensor[0]} has one range for all its heads, so they share a scale")
    return amax, notes
