"""Plans a search: which modules it measures and on which rows, and what every choice must suit."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from quantcal_api.outcome import Cause
from quantcal_api.schemes import PRESETS, UNQUANTIZED
from quantcal_api.spec import Quantization
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.sizes import format_size, parse_size
from quantcal_worker.dataset.sample import Sample, token_digest
from quantcal_worker.plan.types import SearchPlan
from quantcal_worker.quantization.candidates import Candidates

_ROW_TOKENS: Final = 512
_FEWEST_TOKENS: Final = 512
_MOST_TOKENS: Final = 2048
_MOST_ROWS: Final = 8
_TIMES_CALIBRATION: Final = 2
"""Between those bounds, all modules together run this many times calibration's tokens."""


class PlannedSearch(NamedTuple):
    plan: SearchPlan
    rows: list[Sample]


def check_candidates(quantization: Quantization, candidates: Candidates) -> None:
    """Refuses a search that has nothing to choose, or a candidate that no loader could take."""
    assert quantization.search
    bits = PRESETS[quantization.scheme].scheme.weights.dtype.num_bits
    for name in quantization.candidates:
        if name != UNQUANTIZED and PRESETS[name].scheme.weights.dtype.num_bits < bits:
            raise _refusal(
                f"has the candidate {name}, which is smaller than {quantization.scheme}: make the "
                "smallest one quantization.scheme"
            )
    if not (quantization.candidates and candidates.base.plan.searched):
        raise _refusal("has nothing to choose: it needs a larger scheme, and a module to take it")
    try:
        _ = candidates.layouts
    except StageError as error:
        raise _refusal(f"cannot use {' and '.join(quantization.candidates)}: {error}") from error
    least = candidates.other_bytes + sum(min(own.values()) for own in candidates.sizes.values())
    if (asked := quantization.search.max_size) and parse_size(asked) < least:
        raise _refusal(
            f"cannot reach a maxSize of {asked}: the smallest checkpoint that these schemes give "
            f"has {format_size(least)} ({least:,} bytes)"
        )


def plan_search(candidates: Candidates, samples: Sequence[Sample], longest: int) -> PlannedSearch:
    """`samples` are never the gate's. No engine of the source takes a row longer than `longest`."""
    modules = candidates.measured
    share = _TIMES_CALIBRATION * sum(map(len, samples)) // len(modules)
    budget, length = min(max(share, _FEWEST_TOKENS), _MOST_TOKENS), min(_ROW_TOKENS, longest)
    texts = sorted((each.text_ids for each in samples), key=lambda ids: -min(len(ids), length))
    # Rows may all start with one system prompt, so each gives its first token and its end.
    pieces = [
        Sample(np.concatenate([ids[:1], ids[1:][1 - length :]])) for ids in texts[:_MOST_ROWS]
    ]
    pieces = [piece for piece in pieces if len(piece) > 2]
    if not pieces:
        raise _refusal("needs a row of three tokens or more that the gate does not use")
    rows = pieces[: max(1, budget // len(pieces[0]))]
    plan = SearchPlan(
        method=1,
        modules=modules,
        lengths=list(map(len, rows)),
        tokens=token_digest(rows),
        most_bytes=candidates.other_bytes
        + sum(max(own.values()) for own in candidates.sizes.values()),
    )
    return PlannedSearch(plan, rows)


def _refusal(problem: str) -> StageError:
    return StageError(Cause.INVALID_SPEC, f"quantization.search {problem}")
