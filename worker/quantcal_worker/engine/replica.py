"""One copy of the model in vLLM, across TP devices. It runs a unit and returns what was seen."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

from vllm import LLM, SamplingParams

from quantcal_worker.engine.failures import explained_run, explained_start
from quantcal_worker.planning.plan import EngineSettings, Unit
from quantcal_worker.planning.tokens import TokenIds

# Steps in which results come back and nothing runs.
_IDLE_STEPS = 16


class Replica:
    def __init__(self, arguments: dict[str, Any], settings: EngineSettings) -> None:
        self._batch_tokens = settings.max_batched_tokens
        with explained_start():
            self.llm = LLM(**arguments)
            self.llm.collective_rpc("attach_taps", args=(settings.observe_kv,))

    def run(self, unit: Unit, samples: Sequence[TokenIds]) -> list[bytes]:
        """Returns the encoded statistics of each TP rank."""
        engine = self.llm.llm_engine
        # With one token generated, the model sees the prompt and nothing else.
        one_token = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
        numbered = enumerate(samples)
        with explained_run():
            self.llm.collective_rpc("begin_unit", args=(unit.histograms,))
            for batch in unit.batches:
                for number, ids in islice(numbered, len(batch)):
                    prompt = {"prompt_token_ids": ids.tolist()}
                    engine.add_request(f"{unit.index}-{number}", prompt, one_token)
                # A step schedules what was added, and on a GPU returns before that has run.
                for _ in range(math.ceil(sum(batch) / self._batch_tokens)):
                    engine.step()
            for _ in range(unit.tokens + _IDLE_STEPS):
                if not engine.has_unfinished_requests():
                    return list(self.llm.collective_rpc("read_unit"))
                engine.step()
            raise RuntimeError(f"its scheduler never ran a sample of unit {unit.index}")

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()
