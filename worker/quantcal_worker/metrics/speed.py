"""Builds the prompts of a serving test, and turns vLLM's timings into latency and throughput."""

from collections.abc import Iterator, Sequence
from itertools import chain, cycle, islice
from typing import NamedTuple

import numpy as np

from quantcal_api.base import ApiModel
from quantcal_api.spec import Serving
from quantcal_worker.common.packing import spans


class Request(NamedTuple):
    first_token_seconds: float
    decoding_seconds: float
    """The time from the request's first token to its last."""
    output_tokens: int


class TimedBatch(NamedTuple):
    """Requests that were sent together."""

    seconds: float
    requests: list[Request]


class Latency(ApiModel):
    """Each figure is in milliseconds."""

    mean: float
    median: float
    p95: float
    p99: float


class Speed(ApiModel):
    requests_per_second: float
    output_tokens_per_second: float
    total_tokens_per_second: float
    time_to_first_token: Latency
    time_per_output_token: Latency


class ServingFigures(ApiModel):
    requests: int
    concurrency: int
    input_length: int
    output_length: int
    source: Speed
    checkpoint: Speed


def prompts(serving: Serving, rows: Sequence[list[int]]) -> Iterator[list[list[int]]]:
    """Yields batches of prompts. They are real text, since a MoE's speed depends on its routing."""
    text = cycle(chain.from_iterable(rows))
    for batch in spans(serving.requests, serving.concurrency):
        yield [list(islice(text, serving.input_length)) for _ in batch]


def summarize(batches: Sequence[TimedBatch], input_length: int) -> Speed:
    seconds = sum(batch.seconds for batch in batches)
    requests = [request for batch in batches for request in batch.requests]
    written = sum(request.output_tokens for request in requests)
    return Speed(
        requests_per_second=len(requests) / seconds,
        output_tokens_per_second=written / seconds,
        total_tokens_per_second=(written + input_length * len(requests)) / seconds,
        time_to_first_token=_latency([each.first_token_seconds for each in requests]),
        time_per_output_token=_latency(
            [each.decoding_seconds / (each.output_tokens - 1) for each in requests]
        ),
    )


def _latency(seconds: Sequence[float]) -> Latency:
    median, p95, p99 = 1000 * np.percentile(seconds, [50, 95, 99])
    return Latency(mean=1000 * float(np.mean(seconds)), median=median, p95=p95, p99=p99)
