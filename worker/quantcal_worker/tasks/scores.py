"""Pairs lm-eval's results for two models, question by question."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import Any

from quantcal_api.base import ApiModel

Results = Mapping[str, Any]


class Score(ApiModel):
    name: str
    """The task as the job names it, or a task in a group that has no score of its own."""
    metric: str
    """lm-eval's name for it, which has the filter after a comma."""
    questions: int
    source: float
    checkpoint: float | None
    """None stands for a score that is not finite."""
    stderr: float | None
    """The standard error of the difference. It is None unless the score is a mean."""
    recovery: float | None
    """The share of the source's score that the checkpoint keeps, if that score is positive."""
    is_gated: bool = False
    """Whether this is the task's first metric that is a mean, or else its first."""
    min_recovery: float | None = None


def figure(score: float | None) -> str:
    return "NaN" if score is None else f"{score:.4g}"


def compare(name: str, loaded: Results, source: Results, checkpoint: Results) -> list[Score]:
    """`loaded` has lm-eval's tasks and groups for the name."""
    scores = []
    for part, leaves in judged_parts(name, list(loaded["tasks"]), source).items():
        own = [_score(part, each, leaves, source, checkpoint) for each in _metrics(source, part)]
        if not own:
            raise ValueError(f"{part} has no metric that is a number")
        gated = next((each for each in own if each.stderr is not None), own[0])
        scores += [each.replace(is_gated=each is gated) for each in own]
    return scores


def judged_parts(name: str, tasks: list[str], results: Results) -> dict[str, list[str]]:
    """Returns the tasks behind each score. A tag has no score of its own, nor have some groups."""
    return {name: tasks} if _metrics(results, name) else {each: [each] for each in tasks}


def _metrics(results: Results, name: str) -> list[str]:
    figures = results["results"].get(name, {}).items()
    return [
        key
        for key, value in figures
        if "," in key
        and "_stderr," not in key
        and isinstance(value, int | float)
        and math.isfinite(value)
    ]


def _score(
    name: str, metric: str, leaves: Sequence[str], source: Results, checkpoint: Results
) -> Score:
    before, after = (float(each["results"][name][metric]) for each in (source, checkpoint))
    values = [[_values(each, leaf, metric) for leaf in leaves] for each in (source, checkpoint)]
    directions = (source["higher_is_better"][leaf].get(metric.partition(",")[0]) for leaf in leaves)
    return Score(
        name=name,
        metric=metric,
        questions=sum(map(len, values[0])),
        source=before,
        checkpoint=after if math.isfinite(after) else None,
        stderr=_paired_error(values[0], values[1], (before, after)),
        recovery=_recovery(before, after, is_lower_better=False in directions),
    )


def _recovery(before: float, after: float, *, is_lower_better: bool) -> float | None:
    if before <= 0:
        return None
    if not math.isfinite(after):
        return 0
    if is_lower_better:
        return before / after if after > 0 else 1
    return max(0, after / before)


def _values(results: Results, task: str, metric: str) -> list[Any]:
    name, _, filter_name = metric.partition(",")
    samples = results["samples"][task]
    return [each[name] for each in samples if each["filter"] == filter_name and name in each]


def _paired_error(
    source: Sequence[list[Any]], checkpoint: Sequence[list[Any]], scores: tuple[float, float]
) -> float | None:
    """A group's score is the mean over its questions, or over its tasks. The scores tell which."""
    pairs = [(a, b) for a, b in zip(source, checkpoint, strict=True) if a]
    if not pairs or not all(
        len(a) == len(b) > 1 and not hasattr(a[0], "__len__") for a, b in pairs
    ):
        return None
    for weights in ([len(a) for a, _ in pairs], [1] * len(pairs)):
        means = (fmean([fmean(pair[side]) for pair in pairs], weights) for side in (0, 1))
        if all(
            math.isclose(mean, score, abs_tol=1e-9)
            for mean, score in zip(means, scores, strict=True)
        ):
            spreads = (
                weight**2
                * variance(float(y) - float(x) for x, y in zip(a, b, strict=True))
                / len(a)
                for weight, (a, b) in zip(weights, pairs, strict=True)
            )
            return math.sqrt(sum(spreads)) / sum(weights)
    return None
