"""Sums up a job's search for its report, and suggests one to a job whose checkpoint failed."""

import math
from typing import Final

from quantcal_api.base import ApiModel
from quantcal_api.schemes import UNQUANTIZED
from quantcal_api.spec import Search
from quantcal_worker.common.errors import StageError
from quantcal_worker.plan.types import SearchRecord
from quantcal_worker.planning.search import check_candidates
from quantcal_worker.quantization.build import build_plan
from quantcal_worker.quantization.candidates import Candidates
from quantcal_worker.quantization.layout import Layout
from quantcal_worker.quantization.search import Frontier
from quantcal_worker.workspace.context import JobContext

_POINTS: Final = 40


class SizeAndKl(ApiModel):
    bytes: int
    kl: float | None


class SearchFigures(ApiModel):
    rounds: list[SizeAndKl]
    """Each checkpoint that was written, with its measured KL. The last is the one that stands."""
    frontier: list[SizeAndKl]
    """The least KL for each size. It is an estimate, scaled to agree with the last round."""


def search_figures(record: SearchRecord) -> SearchFigures:
    frontier, last = Frontier(record), record.rounds[-1]
    factor = last.kl / last.estimate if last.kl and last.estimate else 1
    span = frontier.most_bytes - frontier.least_bytes
    # The curve is steepest at its start, so the points are closest there.
    sizes = [frontier.least_bytes + span * (n / _POINTS) ** 2 for n in range(_POINTS + 1)]
    points = {each.bytes: each.estimate for each in [*map(frontier.within_size, sizes), last]}
    return SearchFigures(
        rounds=[SizeAndKl(bytes=each.bytes, kl=each.kl) for each in record.rounds],
        frontier=[SizeAndKl(bytes=size, kl=factor * points[size]) for size in sorted(points)],
    )


def suggest_search(job: JobContext) -> tuple[Search | None, list[str]]:
    """Returns the search that is worth trying next, if any, and notes on it."""
    quantization, notes = job.spec.quantization, []
    assert quantization
    if job.layout.plan.kv_cache:
        notes.append("the error includes that of the FP8 KV cache, which no search changes")
    if not job.spec.dataset:
        notes.append("quantization.search needs a dataset")
    tried = quantization.search
    candidates = quantization.replace(search=tried or Search()).candidates
    if tried and tried.max_size:
        notes.append("if a search with no maxSize has failed too, raise maxSize")
    elif tried and job.search:
        last = job.search.rounds[-1]
        if (larger := Frontier(job.search).within_estimate(last.estimate / 4)).bytes > last.bytes:
            notes.append("the search ran out of rounds before it reached its largest checkpoint")
            return tried.replace(max_size=f"{math.ceil(larger.bytes / 2**20)}Mi"), notes
        if UNQUANTIZED in candidates:
            return None, [*notes, "the search found no checkpoint within these limits"]
        candidates.append(UNQUANTIZED)
    search = Search(candidates=candidates)
    spec = job.spec.replace(quantization=quantization.replace(search=search))
    assert spec.quantization
    try:
        source, collected = job.layout.source, job.plan.coverage
        plan = build_plan(spec.quantization, source, collected, spec.parallelism.expert_parallel)
        check_candidates(spec.quantization, Candidates(spec, Layout(plan, source, ()), collected))
    except StageError as error:
        return None, [*notes, f"try a scheme with more bits, since {error}"]
    return search, notes
