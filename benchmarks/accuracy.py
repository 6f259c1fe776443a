"""Each scheme's KL divergence from the float32 model, beside the peers' strongest recipes.

    python -m benchmarks.accuracy ARTICLES.jsonl [--no-peer] [--schemes NAME ...] [--model M]

ARTICLES has one `text` in each row, such as the articles of WikiText-2's validation split. vLLM
calibrates once. Each checkpoint is then decoded by the tests' decoder, which shares nothing with
the writer, and run in transformers with its inputs really quantized. The figures of the verify
stage are shown beside those. A time is that of quantizing alone, which for a peer includes its
forward passes.
"""

import argparse
import json
import math
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.accuracy_peers import GROUP_SIZE, NAMES, RECIPES
from benchmarks.divergence import Subject, log_probabilities, mean_kl, perplexity
from benchmarks.workloads import DEVICE, SMALL_ENGINE
from quantcal_worker.engine import environment
from tests.support.commands import run
from tests.support.decoding import decode
from tests.support.jobs import report_in, run_here, write_spec
from tests.support.rows import write_rows

TARGETS = {
    "w4a16": "0.047, and 0.9x the peer's",
    "nvfp4": "0.14, and 0.7x the peer's",
    "nvfp4a16": "0.030, and below the peer's",
    "mxfp4": "below the peer's",
    "mxfp8": "none",
    "fp8-static": "below the peer's",
    "int8-dynamic": "0.0065",
    "int8-static": "0.034",
}
"""For SmolLM2-135M. With another model, each scheme should be below the peer's."""
# The benchmark measures, and the gate is not its subject.
UNLIMITED = {"maxKl": 100, "maxPerplexityIncrease": 100}


class Runs:
    """Calibrates once, and then writes and measures checkpoints from those statistics."""

    def __init__(self, folder, subject, *, many_rows=False):
        self._folder, self._subject = folder, subject
        calibration, self.held_out = subject.split_rows()
        if many_rows:
            calibration = subject.many_rows()
        write_rows(folder / "rows.jsonl", calibration)
        write_rows(folder / "held-out.jsonl", self.held_out)
        self._dataset = {"uri": "rows.jsonl", "samples": len(calibration)}
        self.exact = log_probabilities(subject.source_model(), self.held_out)
        self.checkpoint, self.served = folder / "out/model", None
        """The latest checkpoint, and what it predicts."""
        run_job(folder, "all", subject, dataset=self._dataset, calibration={"collect": "all"})

    def job(self, scheme, settings, **limits):
        groups = {"groupSize": GROUP_SIZE} if scheme == "w4a16" else {}
        rows = {"uri": "held-out.jsonl", "samples": len(self.held_out)}
        return write_job(
            self._folder,
            "out",
            self._subject,
            dataset=self._dataset,
            calibration={"from": "all/calibration"},
            quantization={"scheme": scheme} | groups | settings,
            verification={"dataset": rows} | UNLIMITED | limits,
        )

    def measure(self, scheme, settings, **limits):
        """Returns the checkpoint's KL in transformers, and the job's report."""
        output = run_here(self.job(scheme, settings, **limits))
        self.served = log_probabilities(as_served(self.checkpoint, self._subject), self.held_out)
        return mean_kl(self.exact, self.served), report_in(output)


def write_job(folder, name, subject, **sections):
    local = Path(subject.model).resolve()
    spec = {
        "model": {"uri": str(local) if local.is_dir() else f"hf://{subject.model}"},
        "engine": SMALL_ENGINE | {"maxBatchedTokens": 4 * subject.tokens},
        # The schemes share an output and keep its work, so the source is measured only once.
        "output": {"uri": name, "overwrite": True, "keepWork": True},
    }
    return write_spec(folder / "job.yaml", spec | sections)


def run_job(folder, name, subject, **sections):
    run_here(write_job(folder, name, subject, **sections))
    return folder / name


class SeparateExperts(torch.nn.ModuleList):
    """Holds a layer's experts as linear modules, under the names that a checkpoint gives them."""

    def __init__(self, stacked):
        experts, hidden, width = stacked.down_proj.shape
        shapes = {"gate_proj": (hidden, width), "up_proj": (hidden, width)}
        shapes["down_proj"] = (width, hidden)
        super().__init__(
            torch.nn.ModuleDict({n: torch.nn.Linear(*s, bias=False) for n, s in shapes.items()})
            for _ in range(experts)
        )

    def forward(self, x, ids, gates):
        output = torch.zeros_like(x)
        for number, expert in enumerate(self):
            rows, places = torch.where(ids == number)
            inner = torch.nn.functional.silu(expert.gate_proj(x[rows])) * expert.up_proj(x[rows])
            output[rows] += expert.down_proj(inner) * gates[rows, places, None]
        return output


def as_served(checkpoint, subject):
    decoded, model = decode(checkpoint), subject.source_model()
    for block in [each for each in model.modules() if hasattr(each, "experts")]:
        block.experts = SeparateExperts(block.experts).to(DEVICE)
    # transformers has its own name for Granite's router.
    state = {name.replace(".router.layer.", ".router."): t for name, t in decoded.state.items()}
    missing, surplus = model.load_state_dict(state, strict=False)
    tied = ["lm_head.weight"] if model.config.tie_word_embeddings else []
    assert (missing, surplus) == (tied, []), "only a tied head is not stored"
    decoded.round_inputs_of(model)
    return model


def ours(folder, subject, schemes, refine):
    """Yields each scheme, its KL and a line about it."""
    runs = Runs(folder, subject)
    for scheme in schemes:
        kl, report = runs.measure(scheme, {"refine": refine})
        before, after = (perplexity(each, runs.held_out) for each in (runs.exact, runs.served))
        [seconds] = (each["seconds"] for each in report["stages"] if each["stage"] == "quantize")
        line = (
            f"quantcal {scheme}: {kl:.5f}, in {seconds:.0f} s, and perplexity "
            f"{before:.2f} to {after:.2f}. "
            f"verify found {report['kl']:.4f}, and {report['basePerplexity']:.2f} to "
            f"{report['perplexity']:.2f}"
        )
        yield scheme, kl, line


def peer_arguments(subject, scheme, recipe, results):
    return [*subject.arguments, f"--scheme={scheme}", f"--recipe={recipe}", f"--results={results}"]


def peer(python, subject, scheme, recipe, *more):
    """Returns the recipe's KL."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = peer_arguments(subject, scheme, recipe, results := Path(folder, "peer.json"))
        run([*python, "-m", "benchmarks.accuracy_peers", *arguments, *more], timeout=None)
        found = json.loads(results.read_text())
    print(f"{recipe} {scheme}: {found['kl']:.4f}, in {found['seconds']:.0f} s", flush=True)
    return found["kl"]


def print_table(found, theirs):
    print(f"\n{'Scheme':<14}{'quantcal':>9}{'Best peer':>11}{'Ratio':>7}  Target")
    for scheme, kl in found.items():
        best = min((each for (own, _), each in theirs.items() if own == scheme), default=math.nan)
        print(f"{scheme:<14}{kl:9.4f}{best:11.4f}{kl / best:7.2f}  {TARGETS[scheme]}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    Subject.add_arguments(parser)
    parser.add_argument("--schemes", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--refine", choices=["auto", "enabled", "disabled"], default="auto")
    parser.add_argument("--recipes", nargs="+", choices=NAMES, default=NAMES, help="the peers'")
    parser.add_argument("--at-once", type=int, default=1, help="the peers that run side by side")
    peers.add_arguments(parser)
    options = parser.parse_args(arguments)
    environment.configure(DEVICE)  # This must come before transformers imports Triton.
    subject, found = Subject.of(options), {}
    with tempfile.TemporaryDirectory() as folder:
        for scheme, kl, line in ours(Path(folder), subject, options.schemes, options.refine):
            found[scheme] = kl
            print(line, flush=True)
    if not options.no_peer:
        python = peers.python(options)
        runs = [(s, r) for s in options.schemes for r in RECIPES[s] if r in options.recipes]
        with ThreadPoolExecutor(options.at_once) as pool:
            theirs = pool.map(lambda each: peer(python, subject, *each), runs)
        print_table(found, dict(zip(runs, theirs, strict=True)))


if __name__ == "__main__":
    main()
