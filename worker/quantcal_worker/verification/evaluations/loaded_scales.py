"""Reads the input and KV scales back from the engine, which drops an unknown one in silence."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantcal_api.base import ApiModel
from quantcal_api.outcome import Cause, Failure
from quantcal_worker.common.errors import and_more
from quantcal_worker.model.tensor_parallel import heads_on_rank
from quantcal_worker.verification.evaluations.base import Evaluation
from quantcal_worker.verification.stored_scales import ScalesBySite, format_scales, scales_agree

if TYPE_CHECKING:
    from quantcal_worker.engine.eval_engine import EvalEngine


class ScalesRead(ApiModel):
    count: int
    mismatches: dict[str, str]
    """For each site whose scale was not loaded, what the engine holds there."""


class LoadedScales(Evaluation[ScalesRead]):
    RESULT = ScalesRead
    key = "scales"

    def measure_checkpoint(self, engine: "EvalEngine") -> ScalesRead:
        if self.run.emulated:  # The engine holds an unquantized model.
            return ScalesRead(count=0, mismatches={})
        stored, ranks = self.run.scales, engine.scales()
        if self.run.planned.baseline.expert_parallel:
            ranks = over_all_experts(ranks)
        return ScalesRead(count=len(stored), mismatches=find_mismatches(stored, ranks))

    def judge(self, result: ScalesRead) -> list[Failure]:
        if not (sites := list(result.mismatches)):
            return []
        held = result.mismatches[sites[0]]
        message = f"vLLM did not load the scale of {and_more(sites)}: it holds {held}"
        return [Failure(cause=Cause.SCALE_NOT_LOADED, message=message)]


def over_all_experts(ranks: Sequence[ScalesBySite]) -> list[ScalesBySite]:
    """Gives each rank the largest scale of all experts. It holds only the largest of its own."""
    sites = [site for site in ranks[0] if site.rpartition(".")[0].endswith(".experts")]
    largest = {site: max(held[site] for held in ranks) for site in sites}
    return [held | largest for held in ranks]


def find_mismatches(stored: ScalesBySite, ranks: Sequence[ScalesBySite]) -> dict[str, str]:
    """Compares the scales in the files with those that each tensor-parallel rank holds."""
    mismatches: dict[str, str] = {}
    for rank, held in enumerate(ranks):
        for site, scales in stored.items():
            found, expected = held.get(site, []), heads_on_rank(scales, rank, len(ranks))
            if not scales_agree(found, expected):
                shown = format_scales(found) or "no scale"
                mismatches.setdefault(site, f"{shown} in place of {format_scales(expected)}")
    return mismatches
