"""One copy of the model in vLLM, across TP devices. It runs a unit and returns what was seen."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from vllm import LLM, SamplingParams

from quantcal_api.outcome import Cause
from quantcal_worker.errors import StageError
from quantcal_worker.planning.plan import EngineSettings, Unit
from quantcal_worker.planning.tokens import TokenIds

_OUT_OF_MEMORY_SIGNS = (
    "out of memory",
    "No available memory",
    "KV cache is needed",
    "Free memory",
)


class Replica:
    def __init__(self, arguments: dict[str, Any], settings: EngineSettings) -> None:
        self._batch_tokens = settings.max_batched_tokens
        with _explained(starting=True):
            self.llm = LLM(**arguments)
            self.llm.collective_rpc("attach_taps", args=(settings.observe_kv,))

    def run(self, unit: Unit, samples: Sequence[TokenIds]) -> list[bytes]:
        """Returns the encoded statistics of each TP rank."""
        engine = self.llm.llm_engine
        # With one token generated, the model sees the prompt and nothing else.
        one_token = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
        numbered = enumerate(samples)
        with _explained(starting=False):
            self.llm.collective_rpc("begin_unit", args=(unit.histograms,))
            for batch in unit.batches:
                for number, ids in islice(numbered, len(batch)):
                    prompt = {"prompt_token_ids": ids.tolist()}
                    engine.add_request(f"{unit.index}-{number}", prompt, one_token)
                # A step schedules what was added, and on a GPU returns before that has run.
                for _ in range(math.ceil(sum(batch) / self._batch_tokens)):
                    engine.step()
            while engine.has_unfinished_requests():
                engine.step()
            return list(self.llm.collective_rpc("read_unit"))

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()


@contextmanager
def _explained(*, starting: bool) -> Iterator[None]:
    """Errors from other processes arrive as text, so it is the text that is read."""
    try:
        yield
    except Exception as error:
        text = " ".join(str(error).split())[:600]
        if any(sign in text for sign in _OUT_OF_MEMORY_SIGNS):
            raise StageError(
                Cause.OUT_OF_GPU_MEMORY,
                "the GPU ran out of memory: raise parallelism.tensorParallel, lower "
                "engine.maxBatchedTokens or dataset.maxLength, or adjust "
                f"engine.gpuMemoryUtilization. vLLM said: {text}",
            ) from error
        if starting and isinstance(error, ValueError | NotImplementedError):
            raise StageError(Cause.INVALID_MODEL, f"vLLM cannot load the model: {text}") from error
        raise StageError(Cause.WORKER_FAULT, f"vLLM failed: {error!r:.600}") from error
