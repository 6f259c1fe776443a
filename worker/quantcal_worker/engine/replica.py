"""Runs calibration's units on one copy of the model in vLLM, and lends it to verification."""

from collections.abc import Callable, Generator, Sequence
from itertools import islice
from typing import Any

from vllm import SamplingParams

from quantcal_worker.common.packing import spans
from quantcal_worker.dataset.sample import Sample
from quantcal_worker.engine.eval_engine import EvalEngine
from quantcal_worker.engine.failures import explained_run, explained_start
from quantcal_worker.engine.lifecycle import shut_down, start
from quantcal_worker.engine.prompts import prompt_of
from quantcal_worker.plan.types import EngineSettings, Unit
from quantcal_worker.statistics.observation import Statistics

# This many extra steps are allowed, in which results come back and nothing runs.
_IDLE_STEPS = 16

Result = Callable[[], Statistics] | bytes
"""A function that waits for one TP rank's statistics, or from another process their encoding."""


class Replica:
    def __init__(self, arguments: dict[str, Any], settings: EngineSettings) -> None:
        self.settings, self._has_hooks = settings, False
        self._remote = arguments["distributed_executor_backend"] != "uni"
        with explained_start():
            self.llm = start(arguments)
            self._attach_hooks()

    def without_hooks(self) -> EvalEngine:
        """Returns the same engine, to evaluate the source with. `run` puts the hooks back."""
        with explained_run():
            self._drain()
            self.llm.collective_rpc("detach")
        self._has_hooks = False
        return EvalEngine(self.llm)

    def run(self, unit: Unit, samples: Sequence[Sample]) -> Generator[int, None, list[Result]]:
        """Yields the unit's tokens so far after each step, and returns each TP rank's result.

        A worker in this process is not waited for, so the next unit keeps its device busy.
        """
        engine = self.llm.llm_engine
        # With one token generated, the model sees the prompt and nothing else.
        one_token = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
        numbered, tokens = enumerate(samples), 0
        with explained_run():
            self._attach_hooks()
            # A full cache would split the first batch, by what this replica happened to run before.
            room = engine.vllm_config.cache_config.kv_cache_max_concurrency
            if engine.get_num_unfinished_requests() + len(unit.batches[0]) >= room:
                self._drain()
            collected = (unit.histograms, unit.moments, unit.moment_start, unit.moment_stride)
            self.llm.collective_rpc("begin_unit", args=collected)
            for batch in unit.batches:
                for number, sample in islice(numbered, len(batch)):
                    prompt = prompt_of(self.llm, sample)
                    engine.add_request(f"{unit.index}-{number}", prompt, one_token)
                # A step schedules what was added, and on a GPU returns before that has run.
                for chunk in spans(sum(batch), self.settings.max_batched_tokens):
                    engine.step()
                    tokens += len(chunk)
                    yield tokens
            self._step_while(self._has_unscheduled_tokens, most=unit.tokens + _IDLE_STEPS)
            if self._remote:
                # After one worker has failed, the others may never answer another call.
                self._drain()
                return list(self.llm.collective_rpc("read_unit", args=(True,)))
            [read] = self.llm.collective_rpc("read_unit", args=(False,))
            return [explained_run()(read)]

    def finish(self) -> None:
        """Waits for the last step, and raises its error."""
        with explained_run():
            self._drain()

    def close(self) -> None:
        shut_down(self.llm)

    def _has_unscheduled_tokens(self) -> bool:
        requests = self.llm.llm_engine.engine_core.engine_core.scheduler.requests.values()
        return any(each.num_computed_tokens < each.num_prompt_tokens for each in requests)

    def _drain(self) -> None:
        self._step_while(self.llm.llm_engine.has_unfinished_requests, most=_IDLE_STEPS)

    def _step_while(self, condition: Callable[[], bool], most: int) -> None:
        for _ in range(most):
            if not condition():
                return
            self.llm.llm_engine.step()
        raise RuntimeError("vLLM's scheduler did not finish a unit")

    def _attach_hooks(self) -> None:
        if not self._has_hooks:
            observed = (self.settings.observe_kv, self.settings.observe_channels)
            self.llm.collective_rpc("attach_hooks", args=observed)
            self._has_hooks = True
