"""Plans `verification.tasks`, so that an unknown task or missing data is found with no GPU held."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Final

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec, Task
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.packing import pack
from quantcal_worker.model.source import SourceModel
from quantcal_worker.plan.types import PlannedTask
from quantcal_worker.tasks.requests import Request

_CHUNK_TOKENS: Final = 2**16
_CHANGED_ANSWERS: Final = 0.05
"""A checkpoint is taken to answer this share of the questions otherwise, for better or worse."""


@dataclass
class TaskRequests:
    planned: list[PlannedTask] = field(default_factory=list)
    chunks: dict[str, list[Request]] = field(default_factory=dict)
    """The requests, by the name of their file."""
    notes: list[str] = field(default_factory=list)

    @property
    def longest(self) -> int:
        return max((each.length for chunk in self.chunks.values() for each in chunk), default=0)


def plan_tasks(spec: Spec, source: SourceModel) -> TaskRequests:
    found, tasks = TaskRequests(), spec.verification.tasks
    if not (tasks and spec.verifies):
        return found
    [(name, times)] = Counter(task.name for task in tasks).most_common(1)
    if times > 1:
        raise StageError(Cause.INVALID_SPEC, f"verification.tasks has {name} twice: remove one")
    # These import lm-eval, which takes seconds.
    from quantcal_worker.tasks.harness import Harness
    from quantcal_worker.tasks.library import open_library

    with open_library(spec) as library:
        harness = Harness(spec, source, library)
        for task in tasks:
            asked = harness.ask(task.name, task.limit)
            chunks = list(pack(asked.requests, lambda each: each.length, _CHUNK_TOKENS))
            planned = PlannedTask(
                name=task.name,
                limit=task.limit,
                questions=sum(asked.questions.values()),
                digest=asked.digest,
                chunks=[sum(each.length for each in chunk) for chunk in chunks],
            )
            found.planned.append(planned)
            found.chunks |= zip(planned.files("requests"), chunks, strict=True)
            fewest = min(asked.questions, key=asked.questions.__getitem__)
            if note := _on_too_few(task, fewest, asked.questions[fewest]):
                found.notes.append(note)
    return found


def _on_too_few(task: Task, part: str, questions: int) -> str | None:
    """The loss that is allowed should be two standard errors, at least for a score near 1."""
    error = 2 * math.sqrt(_CHANGED_ANSWERS / questions)
    if task.min_recovery is None or error <= 1 - task.min_recovery:
        return None
    advice = "lower minRecovery"
    if task.limit and task.min_recovery < 1:
        needed = round(4 * _CHANGED_ANSWERS / (1 - task.min_recovery) ** 2)
        advice = f"raise its limit to {needed:,} questions or more, or {advice}"
    return (
        f"{questions:,} questions of {part} are too few to tell a minRecovery of "
        f"{task.min_recovery:g} from chance, which moves the score by about {error:.1%}: {advice}"
    )
