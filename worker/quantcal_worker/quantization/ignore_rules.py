"""Matches the rules of `ignore` and `overrides` against module names, in bounded time.

Only the names that match go into the checkpoint's config, so no engine runs a user's pattern.
"""

import math
import re
import time
from collections.abc import Collection, Iterable
from typing import Final

import regex

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError

_PATTERN: Final = "re:"
_SPARE_SECONDS: Final = 5.0
_SECONDS_PER_NAME: Final = 25e-6
"""Several times what an ordinary pattern takes. Both count this process's CPU time."""
_MOST_REPEATS: Final = 100_000
"""`regex` unrolls counted repeats as it compiles, where its time limit does not apply."""


def match_rules(
    rules: Iterable[str], names: Collection[str], field: str = "ignore"
) -> dict[str, set[str]]:
    """Returns the names that each rule matches. `field` is where the spec has the rules.

    A plain rule matches whole parts of a name: `mlp.gate` is not `mlp.gate_proj`.
    """
    deadline = time.process_time() + _SPARE_SECONDS
    dotted = {f".{name}.": name for name in names}
    matched = {}
    for rule in dict.fromkeys(rules):
        deadline += _SECONDS_PER_NAME * len(names)
        if not rule.startswith(_PATTERN):
            parts = f".{rule}."
            matched[rule] = {name for whole, name in dotted.items() if parts in whole}
            continue
        try:
            matched[rule] = _match_pattern(rule, names, deadline)
        except ValueError as error:
            raise StageError(Cause.INVALID_SPEC, f"quantization.{field}: {rule} {error}") from error
    return matched


def _match_pattern(rule: str, names: Iterable[str], deadline: float) -> set[str]:
    pattern = _compile(rule)
    try:
        # A negative timeout would mean none.
        return {
            name
            for name in names
            if pattern.match(name, timeout=max(0.0, deadline - time.process_time()))
        }
    except (TimeoutError, MemoryError) as error:
        problem = "takes too long to match: remove repeats that nest or overlap, such as (.|.)*"
        raise ValueError(problem) from error


def _compile(rule: str) -> regex.Pattern[str]:
    text = rule.removeprefix(_PATTERN)
    counts = (max(1, int(count)) for count in re.findall(r"\{\s*(\d+)", text))
    if math.prod(counts) > _MOST_REPEATS:
        raise ValueError("has repeat counts too large for a module's name: use + or *")
    try:
        re.compile(text)  # The syntax is Python's, without what `regex` adds to it.
        return regex.compile(text, cache_pattern=False)
    except (re.error, regex.error, OverflowError, RecursionError, ValueError) as error:
        raise ValueError(f"is not a pattern: {error}") from error
