"""Defines what a task asks of an engine, and what the engine answers."""

from typing import Any

from pydantic import Field, RootModel

from quantcal_api.base import ApiModel


class Request(ApiModel):
    tokens: list[int]
    scored: int = 0
    """How many last tokens' log-probability is asked for. With none, text is generated."""
    sampling: dict[str, Any] = Field(default_factory=dict)
    """Arguments of vLLM's `SamplingParams`."""

    @property
    def length(self) -> int:
        return len(self.tokens) + int(self.sampling.get("max_tokens", 0))


Answer = tuple[float, bool] | str
"""The scored tokens' log-probability and whether each was the likeliest, or else the text."""

Requests = RootModel[list[Request]]
Answers = RootModel[list[Answer]]
