"""Whole jobs with a search. The engines are stood in for, and the checkpoints are real."""

import itertools
import json
import shutil

import pytest

from quantcal_worker.quantization import layout
from quantcal_worker.stages import pipeline
from quantcal_worker.storage.local import Local
from quantcal_worker.verification.evaluations.held_out import (
    Accuracies,
    DraftAcceptance,
    HeldOutAccuracy,
)
from quantcal_worker.verification.sensitivity import Sensitivities
from quantcal_worker.verification.source_units import source_run
from quantcal_worker.workspace.context import JobContext
from tests.support.decoding import decode
from tests.support.injected import FOUND
from tests.support.jobs import load_spec, report_in, without_lock
from tests.support.killing import Killed
from tests.support.models import write_tiny_model, written_tensors

MODULES = ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")
NAMES = [f"model.layers.{layer}.{module}" for layer in range(4) for module in MODULES]
LOSSES = dict.fromkeys(NAMES, 0.0005) | {NAMES[1]: 0.05, NAMES[3]: 0.04, NAMES[-1]: 0.04}
"""What each module adds to the KL in four bits. Together they come to 0.1365."""


class Search:
    """Sensitivities are in proportion to LOSSES, and the gate adds those up."""

    def __init__(self, job, quantcal, folder, monkeypatch):
        self._job, self._quantcal, self.out = job, quantcal, folder / "out"
        self.factor, self.floor, self.measured = 1, 0, []
        calibrate = pipeline.calibrate

        def calibrate_and_measure(spec, address):
            calibrate(spec, address)
            if not spec.searches:
                return
            own = Sensitivities(source_run(JobContext.open(spec)))
            for file in own.missing_source_files():
                own.cache.folder.write(file, own.measure_source(None, file))

        monkeypatch.setattr(pipeline, "calibrate", calibrate_and_measure)
        monkeypatch.setattr(
            Sensitivities, "measure_source", lambda own, _, f: self._sense(own._files[f])
        )
        monkeypatch.setattr(
            HeldOutAccuracy, "measure_checkpoint", lambda own, _: self._gate(own.run)
        )
        monkeypatch.setattr(layout, "SHARD_BYTES", 2**18)

    def _sense(self, module):
        self.measured.append(module)
        return json.dumps({"kl": self.factor * LOSSES[module]}).encode()

    def _gate(self, run):
        modules = run.job.layout.plan.modules.items()
        kl = sum(LOSSES[name] for name, each in modules if each.scheme.weights.dtype == "int4")
        return Accuracies(by_predictor={"model": FOUND.replace(kl=self.floor + kl, perplexity=10)})

    def job(self, max_kl=0.03, sections=(), **quantization):
        settings = {"scheme": "w4a16", "groupSize": 32, "search": {}} | quantization
        return self._job(quantization=settings, verification={"maxKl": max_kl}, **dict(sections))

    def run(self, *arguments, **settings):
        return self._quantcal("run", self.job(*arguments, **settings))

    @property
    def report(self):
        return report_in(self.out)

    @property
    def larger(self):
        """The modules that the published files hold in more than four bits."""
        codes = decode(self.out / "model").codes
        first = {n: n.replace("qkv_", "q_").replace("gate_up_", "up_") for n in NAMES}
        return {n for n in NAMES if first[n] not in codes or codes[first[n]].abs().max() > 8}


@pytest.fixture
def model(tmp_path):
    return write_tiny_model(tmp_path / "source", "qwen3", num_hidden_layers=4)


@pytest.fixture
def search(job, quantcal, engines, tmp_path, monkeypatch):
    return Search(job, quantcal, tmp_path, monkeypatch)


def test_it_raises_the_sensitive_modules_and_corrects_an_estimate_that_was_too_low(search):
    result = search.run()

    assert result.exit_code == 0, result.output
    report = search.report
    assert [each["kl"] for each in report["search"]["rounds"]] == pytest.approx([0.1365, 0.0065])
    assert search.larger == {NAMES[1], NAMES[3], NAMES[-1]}
    assert {n for n, s in report["checkpoint"]["schemes"].items() if s == "w8a16"} == search.larger
    tensors = written_tensors(search.out / "model")
    assert report["search"]["rounds"][-1]["bytes"] == sum(t.nbytes for t in tensors.values())
    linear = sum(t.nbytes for name, t in tensors.items() if "_proj." in name)
    weights = sum(codes.numel() for codes in decode(search.out / "model").codes.values())
    assert report["checkpoint"]["bitsPerWeight"] == pytest.approx(8 * linear / weights)


@pytest.mark.parametrize("refine", ["disabled", "enabled"])
def test_the_last_round_is_the_checkpoint_that_the_same_overrides_give(search, refine):
    assert search.run(refine=refine).exit_code == 0
    found, schemes = without_lock(search.out / "model"), search.report["checkpoint"]["schemes"]
    shutil.rmtree(search.out)
    overrides = [{"match": name, "scheme": scheme} for name, scheme in schemes.items()]

    assert search.run(refine=refine, search=None, overrides=overrides).exit_code == 0
    assert without_lock(search.out / "model") == found


def test_stages_run_by_hand_rewrite_only_the_files_that_change(search, quantcal):
    job = search.job()
    quantcal("prepare", job)
    pipeline.calibrate(load_spec(job), None)
    quantcal("merge", job)
    assert "run `quantcal search`" in quantcal("quantize", job).stderr
    assert [quantcal(stage, job).exit_code for stage in ("search", "quantize")] == [0, 0]
    shards = sorted(search.out.glob("model/*.safetensors"))
    layers = {
        path: "".join(json.loads(path.read_bytes()[8:].partition(b"}}")[0] + b"}}"))
        for path in shards
    }

    assert [quantcal("verify", job).exit_code for _ in range(2)] == [4, 4]
    kept = {path: path.stat().st_mtime_ns for path in shards if path.exists()}
    assert [quantcal(stage, job).exit_code for stage in ("quantize", "verify")] == [0, 0]

    changed = {name.rsplit(".", 2)[0] for name in search.larger}
    assert set(kept) == {
        path for path in shards if not any(each in layers[path] for each in changed)
    }
    assert 0 < len(kept) < len(shards)
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_killed_at_any_write_it_ends_with_the_same_checkpoint(search, monkeypatch, engines):
    job = search.job(smoothing=False, clipping=False, errorFeedback=False)
    pipeline.run(load_spec(job))
    expected = without_lock(search.out / "model")
    shutil.rmtree(search.out)
    # Each run gets a little further than the one before, and is killed at another place.
    for kills in itertools.count():
        with monkeypatch.context() as patch:
            writes, write = itertools.count(), Local.write

            def mortal(*arguments, writes=writes, write=write, most=kills):
                if next(writes) >= most:
                    raise Killed
                return write(*arguments)

            patch.setattr(Local, "write", mortal)
            try:
                pipeline.run(load_spec(job))
                break
            except Killed:
                pass

    assert kills > 10
    assert without_lock(search.out / "model") == expected
    assert len(search.report["search"]["rounds"]) == 2


def test_a_finished_search_needs_no_engine_and_survives_the_loss_of_its_work(search, engines):
    search.run()
    files, loads = without_lock(search.out / "model"), len(engines)
    assert (search.run().exit_code, len(engines)) == (0, loads)
    shutil.rmtree(search.out / "work")

    assert search.run().exit_code == 0
    assert without_lock(search.out / "model") == files
    assert len(search.measured) == len(NAMES)


def test_the_advice_of_a_failed_gate_passes_with_no_new_calibration(search, engines):
    assert search.run(search=None).exit_code == 3
    advice, units = search.report["advice"]["search"], list(engines.calibrated)

    assert search.run(search=advice).exit_code == 0
    assert (advice["candidates"], engines.calibrated) == (["w8a16"], units)


def test_a_limit_out_of_reach_ends_with_the_best_and_publishes_nothing(search):
    search.floor = 0.05
    result = search.run()

    assert (result.exit_code, (search.out / "model/config.json").exists()) == (3, False)
    assert search.report["kl"] == pytest.approx(0.05)
    assert search.report["advice"]["search"]["candidates"] == ["w8a16", "unquantized"]


def test_a_size_gives_the_most_accurate_checkpoint_that_fits(search, quantcal):
    least = json.loads(quantcal("plan", "--json", search.job(search=None)).stdout)[
        "checkpointBytes"
    ]
    most = least + 128 * 128 // 2 + 1000  # This has room for one o_proj in eight bits.
    result = search.run(1, search={"maxSize": f"{most / 1000}K"})

    assert result.exit_code == 0, result.output
    assert (search.larger, len(search.report["search"]["rounds"])) == ({NAMES[1]}, 1)
    assert least < search.report["checkpoint"]["bytes"] <= most


def test_it_leaves_alone_what_the_job_has_settled(search):
    overrides = [{"match": NAMES[1], "scheme": "w4a16"}]
    result = search.run(
        0.06, overrides=overrides, ignore=[NAMES[0]], search={"candidates": ["unquantized"]}
    )

    assert result.exit_code == 0, result.output
    schemes = search.report["checkpoint"]["schemes"]
    assert [schemes[name] for name in NAMES[:2]] == ["unquantized", "w4a16"]
    assert schemes[NAMES[3]] == "unquantized"
    assert NAMES[0] not in search.measured


def test_with_reused_statistics_the_source_is_loaded_once(search, engines, job, quantcal, tmp_path):
    quantcal("run", job(quantization={"scheme": "w4a16"}, output={"uri": "first"}))
    result = search.run(sections={"calibration": {"from": str(tmp_path / "first/calibration")}})

    assert result.exit_code == 0, result.output
    assert [subject for subject, _ in engines] == ["source", "checkpoint", "checkpoint"]


def test_plan_says_what_it_will_cost(search, quantcal):
    text = quantcal("plan", search.job()).stdout
    figures = json.loads(quantcal("plan", "--json", search.job()).stdout)

    assert figures["searchedModules"] == len(NAMES)
    assert f"16 modules, {figures['searchTokens']:,} tokens through the source" in text
    # Four bits, a 16-bit scale for each 32 weights, and each tensor's shape.
    assert figures["bitsPerWeight"] == pytest.approx(4.5, abs=0.01)
    assert f"at least {figures['bitsPerWeight']:.2f} bits a weight" in text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"search": {"maxSize": "1Ki"}}, "the smallest checkpoint that these schemes give has"),
        ({"search": {"candidates": ["w4a16"]}}, "has nothing to choose"),
        ({"scheme": "w8a16", "search": {"candidates": ["nvfp4"]}}, "smaller than w8a16"),
        ({"search": {"candidates": ["fp8-block"]}}, "cannot use fp8-block"),
        ({"search": {"maxSize": "24 GB"}}, "maxSize"),
    ],
)
def test_a_search_that_cannot_work_is_refused_by_plan(search, quantcal, settings, words):
    result = quantcal("plan", search.job(**settings))

    assert result.exit_code == 2, result.output
    assert words in result.stderr


@pytest.mark.parametrize(("factor", "broken_round", "rounds"), [(1, 1, 2), (1e5, 2, 3)])
def test_a_round_whose_draft_collapses_does_not_end_the_search(
    search, factor, broken_round, rounds
):
    """The first case starts too small. The second starts with a pass, and must go back to it."""
    search.factor, gate, numbers = factor, search._gate, itertools.count(1)
    collapsed = DraftAcceptance(source=0.8, checkpoint=0.1)
    search._gate = lambda run: gate(run).replace(
        draft_acceptance=collapsed if next(numbers) == broken_round else None
    )
    result = search.run()

    assert result.exit_code == 0, result.output
    assert len(search.report["search"]["rounds"]) == rounds
