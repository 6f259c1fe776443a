"""Runs lm-eval on a stand-in for a model, which tokenizes as its own vLLM backend does."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Final

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import (
    handle_stop_sequences,
    has_bos_prefix,
    normalize_gen_kwargs,
    postprocess_generated_text,
)
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.common.digests import digest
from quantcal_worker.common.errors import StageError
from quantcal_worker.dataset.tokens import load_tokenizer
from quantcal_worker.model.source import SourceModel
from quantcal_worker.tasks.library import TaskLibrary, explained
from quantcal_worker.tasks.requests import Answer, Request
from quantcal_worker.tasks.scores import Score, compare, judged_parts

_SEED: Final = 1234
"""lm-eval's default, so that both choose the same few-shot examples."""
_SAMPLING: Final = (
    *("temperature", "top_p", "top_k", "min_p", "min_tokens", "skip_special_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_SPARE_POSITIONS: Final = 16
_MOST_TOKENS: Final = 2**17


@dataclass(frozen=True)
class Asked:
    requests: list[Request]
    questions: dict[str, int]
    """The number behind each score that is judged."""
    digest: str


@dataclass(frozen=True)
class Harness:
    spec: Spec
    source: SourceModel
    library: TaskLibrary

    def ask(self, name: str, limit: int | None) -> Asked:
        """Returns a task's requests. It also scores made-up answers, to find faults early."""
        with explained(name):
            model, results = self._run(self._load(name), limit, None)
            return self._asked(name, model, results)

    def score(
        self, name: str, limit: int | None, source: Sequence[Answer], checkpoint: Sequence[Answer]
    ) -> list[Score]:
        with explained(name):
            tasks = self._load(name)
            _, of_source = self._run(tasks, limit, iter(source))
            _, of_checkpoint = self._run(tasks, limit, iter(checkpoint))
            return compare(name, tasks, of_source, of_checkpoint)

    def _load(self, name: str) -> dict[str, Any]:
        _seed()  # Some tasks shuffle their choices as they load.
        return self.library.load(name)

    def _run(
        self, tasks: dict[str, Any], limit: int | None, answers: Iterator[Answer] | None
    ) -> tuple["_Model", dict[str, Any]]:
        _seed()
        for task in tasks["tasks"].values():
            task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
            task.set_fewshot_seed(_SEED)
        limit_of_model = self.source.config.max_length or _MOST_TOKENS
        model = _Model(
            self._tokenizer, min(limit_of_model, _MOST_TOKENS) - _SPARE_POSITIONS, answers
        )
        trusts_code = self.library.trusts_code
        return model, evaluate(
            model, tasks, limit, bootstrap_iters=0, confirm_run_unsafe_code=trusts_code
        )

    def _asked(self, name: str, model: "_Model", results: dict[str, Any]) -> Asked:
        samples = results["samples"]
        hashes = {
            f"{task}/{each['doc_id']}": each["doc_hash"]
            for task in samples
            for each in samples[task]
        }
        questions = {
            part: sum(len({each["doc_id"] for each in samples[task]}) for task in tasks)
            for part, tasks in judged_parts(name, list(samples), results).items()
        }
        return Asked(model.requests, questions, digest(self.library.digest, hashes, model.requests))

    @cached_property
    def _tokenizer(self) -> Any:
        if not self.source.has_tokenizer:
            message = f"{self.source.uri} has no tokenizer, which verification.tasks needs"
            raise StageError(Cause.INVALID_MODEL, message)
        return load_tokenizer(self.source, trust_remote_code=self.spec.model.trust_remote_code)


def _seed() -> None:
    random.seed(0)
    np.random.seed(_SEED)


class _Model(TemplateLM):
    """Records the requests, and hands out stored answers in the same order, or made-up ones."""

    def __init__(self, tokenizer: Any, max_length: int, answers: Iterator[Answer] | None) -> None:
        super().__init__()
        self.tokenizer, self._max_length, self._answers = tokenizer, max_length, answers
        self.requests: list[Request] = []

    @property
    def eot_token_id(self) -> Any:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        first = self.tokenizer.bos_token_id
        return int(self.eot_token_id if first is None else first)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        has_prefix = has_bos_prefix(string, self.tokenizer.decode(self.prefix_token_id))
        adds = add_special_tokens is not False and not has_prefix
        return list(self.tokenizer.encode(string, add_special_tokens=adds))

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: object) -> list[Any]:
        asked = []
        for _texts, context, continuation in requests:
            if not 0 < len(continuation) < self._max_length:
                raise ValueError(f"an answer has {len(continuation):,} tokens")
            tokens = (context + continuation)[-self._max_length :]
            asked.append(Request(tokens=tokens, scored=len(continuation)))
        return self._answer(asked, made_up=(-1.0, False))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        totals: list[float] = []
        for (text,) in (each.args for each in requests):
            windows = get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self._max_length - 1, context_len=1
            )
            asked = [(None, *make_disjoint_window(window)) for window in windows]
            totals.append(sum(found for found, _ in self._loglikelihood_tokens(asked)))
        return totals

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        asked, end = [], self.tokenizer.eos_token
        for number, (context, given) in enumerate(each.args for each in requests):
            settings = normalize_gen_kwargs(given)
            most, stops = settings["max_gen_toks"], handle_stop_sequences(settings["until"], end)
            if most >= self._max_length:
                raise ValueError(
                    f"it generates {most:,} tokens, which is more than the model takes"
                )
            sampling = {"temperature": 0} | {k: settings[k] for k in _SAMPLING if k in settings}
            sampling |= {"max_tokens": most, "stop": list(filter(None, stops)), "seed": number}
            tokens = self.tok_encode(context)[most - self._max_length :] or [self.prefix_token_id]
            asked.append(Request(tokens=tokens, sampling=sampling))
        pairs = zip(asked, self._answer(asked, made_up="0"), strict=True)
        return [postprocess_generated_text(text, r.sampling["stop"], None) for r, text in pairs]

    def _answer(self, asked: list[Request], made_up: Answer) -> list[Any]:
        self.requests += asked
        return list(islice(self._answers, len(asked))) if self._answers else [made_up] * len(asked)
