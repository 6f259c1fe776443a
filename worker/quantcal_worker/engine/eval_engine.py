"""Runs the source or the checkpoint in vLLM, and answers what the evaluations ask of it."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.dataset.sample import Sample
from quantcal_worker.engine import lifecycle
from quantcal_worker.engine.arguments import Arguments
from quantcal_worker.engine.failures import explained_run, explained_start
from quantcal_worker.engine.prompts import prompt_of
from quantcal_worker.metrics.speed import Request, TimedBatch
from quantcal_worker.quantization.fake_quant import FakeQuantRules
from quantcal_worker.tasks import requests as task_requests


def compute_capability() -> int | None:
    """Returns a number such as 90 for an H100, or None on a CPU."""
    capability = current_platform.get_device_capability()
    return int(capability.to_int()) if capability else None


class EvalEngine:
    """A method's `source` argument is what the same method returned for the source model."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    @classmethod
    def start(cls, arguments: Arguments) -> Self:
        # What a CPU lacks is known when the job is planned, and Hopper lacks nothing.
        with explained_start(has_every_kernel=compute_capability() in (None, 90)):
            return cls(lifecycle.start(arguments))

    def scales(self) -> list[dict[str, list[float]]]:
        """Returns the input and KV scales that each tensor-parallel rank holds, by site."""
        return self._call("read_scales")

    def fake_quantize(self, rules: FakeQuantRules) -> list[str]:
        """Applies the rules from now on, and returns the sites that the model does not have."""
        return list(self._call("round_inputs", rules.model_dump_json())[0])

    @contextmanager
    def with_noise(self, module: str, size: float) -> Iterator[None]:
        """Meanwhile each of the module's inputs gets noise of `size` times its token's RMS."""
        if not self._call("add_noise", module, size)[0]:
            raise StageError(
                Cause.COUNT_MISMATCH,
                f"the search cannot measure {module}, since vLLM has no module of that name: add "
                "it to quantization.ignore",
            )
        yield
        self._call("detach")

    def predict(self, row: Sample, source: bytes | None = None) -> bytes:
        """Returns the encoded predictions of each text token of one row."""
        self._call("watch_outputs")
        self._prefill(row)
        return bytes(self._call("read_predictions", row.tagged.tolist(), source)[0])

    def blocks(self, row: Sample, source: bytes | None = None) -> bytes:
        """Returns each block's output on one row, or with `source` each block's error."""
        self._call("watch_blocks", row.tagged.tolist(), source)
        self._prefill(row)
        return bytes(self._call("read_blocks")[0])

    def answer(self, requests: Sequence[task_requests.Request]) -> list[task_requests.Answer]:
        """Runs a task's requests in batches, as lm-eval's own vLLM backend does."""
        scoring = {"temperature": 0, "max_tokens": 1, "prompt_logprobs": 1, "detokenize": False}
        as_written = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        settings = [
            SamplingParams(**scoring if r.scored else as_written | r.sampling) for r in requests
        ]
        with explained_run():
            prompts = [{"prompt_token_ids": request.tokens} for request in requests]
            outputs = self._llm.generate(prompts, settings, use_tqdm=False)
        return list(map(_answer, requests, outputs))

    def time(self, prompts: Sequence[list[int]], tokens: int) -> TimedBatch:
        start = time.perf_counter()
        stats = [each.metrics for each in self._generate(prompts, tokens)]
        return TimedBatch(
            time.perf_counter() - start,
            [
                Request(
                    each.first_token_latency,
                    each.last_token_ts - each.first_token_ts,
                    each.num_generation_tokens,
                )
                for each in stats
            ],
        )

    def close(self) -> None:
        lifecycle.shut_down(self._llm)

    def _prefill(self, row: Sample) -> None:
        one_token = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
        with explained_run():
            # `LLM.generate` would take a processed prompt for plain tokens, and drop its images.
            self._llm.llm_engine.add_request("0", prompt_of(self._llm, row), one_token)
            self._llm.wait_for_completion(use_tqdm=False)

    def _generate(self, prompts: Sequence[list[int]], tokens: int) -> Any:
        settings = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False
        )
        with explained_run():
            requests = [{"prompt_token_ids": ids} for ids in prompts]
            return self._llm.generate(requests, settings, use_tqdm=False)

    def _call(self, method: str, *arguments: object) -> list[Any]:
        with explained_run():
            return list(self._llm.collective_rpc(method, args=arguments))


def _answer(request: task_requests.Request, output: Any) -> task_requests.Answer:
    if not request.scored:
        return str(output.outputs[0].text)
    last = slice(-request.scored, None)
    pairs = zip(output.prompt_logprobs[last], request.tokens[last], strict=True)
    found = [
        (table[token].logprob, max(e.logprob for e in table.values())) for table, token in pairs
    ]
    total = sum(own for own, _ in found)
    # An answer is stored as JSON, which has no infinity and no NaN.
    return total if math.isfinite(total) else -1e9, all(own == best for own, best in found)
