"""Stands in for the engines alone, so that whole jobs run in the quick tier."""

import safetensors.torch
import torch

from quantcal_api.outcome import Accuracy
from quantcal_worker.metrics import predictions
from quantcal_worker.metrics.speed import Request, TimedBatch
from quantcal_worker.model.weight_files import weight_paths
from quantcal_worker.stages import pipeline
from quantcal_worker.storage.download import wait_for
from quantcal_worker.verification.eval_run import EvalRun
from quantcal_worker.verification.evaluator import Evaluator
from quantcal_worker.workspace.workspace import Workspace
from tests.support.stored import store_partials

FOUND = Accuracy(kl=0.08, perplexity=11, base_perplexity=10, top1_agreement=0.9)
LOOSE = {"maxKl": 0.1, "maxPerplexityIncrease": 0.2}
"""FOUND is within these."""
ERRORS = {"0.mlp": 3, "0.self_attn": 0.5, "1.mlp": 6, "1.self_attn": 0.5}
_PREDICTED = predictions.encode({"model": predictions.Predictions(*map(torch.zeros, [1] * 4))})


class Engines(list):
    """What verification loaded. An exception in `raises` comes from the next checkpoint."""

    def __init__(self, monkeypatch):
        self.raises, self.calibrated = None, []
        monkeypatch.setattr(
            Evaluator, "_start_engine", lambda its, model, _: self._start(its.run, model)
        )
        monkeypatch.setattr(EvalRun, "check_node", lambda _: None)
        monkeypatch.setattr(predictions, "compare", lambda *_: [])
        monkeypatch.setattr(predictions, "accuracy", lambda _: FOUND)
        monkeypatch.setattr(pipeline, "calibrate", self._calibrate)

    def _calibrate(self, spec, _):
        workspace = Workspace(spec)
        plan = workspace.load_plan()
        units = workspace.uncalibrated(plan)
        for unit in units:
            workspace.work(plan.fingerprint).read_samples(unit)
        self.calibrated += [unit.index for unit in units]
        store_partials(spec, plan, units)

    def _start(self, run, model):
        self.append((run.subject, run.emulated))
        assert run.cache.rows()
        for path in weight_paths(model.wait_until_loadable()):
            wait_for(model.folder, path)
        if run.subject == "checkpoint":
            error, self.raises = self.raises, None
            if error:
                raise error
        return _Engine(run)


class _Engine:
    """An EvalEngine that holds the right scales, and always predicts the same."""

    def __init__(self, run):
        self._run = run

    def scales(self):
        return [self._run.scales]

    def fake_quantize(self, rules):
        return []

    def predict(self, ids, source=None):
        return _PREDICTED

    def blocks(self, ids, source=None):
        errors = {f"model.layers.{name}": torch.tensor(error) for name, error in ERRORS.items()}
        return safetensors.torch.save(errors)

    def answer(self, requests):
        """A model prefers the choice that ends in "a". The checkpoint errs where there is a "!"."""
        errs = self._run.subject == "checkpoint"
        texts = [bytes(token for token in each.tokens if token < 256) for each in requests]
        return [(-1.0 if t.endswith(b"a") != (errs and b"!" in t) else -2.0, False) for t in texts]

    def time(self, prompts, tokens):
        """The source takes two seconds for a batch, and the checkpoint one."""
        seconds = {"source": 2, "checkpoint": 1}[self._run.subject]
        return TimedBatch(seconds, [Request(0.1, 0.5, tokens) for _ in prompts])

    def close(self):
        pass
