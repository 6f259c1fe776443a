"""The figures behind the default limits: each scheme's default recipe, and plain 4-bit rounding.

    python -m benchmarks.gate ARTICLES.jsonl [--model URI] [--rows articles] [--recipe w4a16]

ARTICLES has one `text` in each row, such as the articles of WikiText-2's validation split. Each
model is calibrated once on those and once on a few chats. Every recipe then goes through the
product's own stages and its default gate. The checkpoints that were calibrated on the chats also
get an FP8 KV cache, which makes them the hardest case that a default recipe has to pass.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.workloads import SMALL_ENGINE
from quantcal_api.outcome import Cause, ExitCode
from quantcal_worker.common.errors import StageError
from tests.support.checkout import ROOT
from tests.support.jobs import report_in, run_here, write_spec

MODELS = [
    "hf://HuggingFaceTB/SmolLM2-135M-Instruct",
    "hf://ibm-granite/granite-3.1-1b-a400m-instruct",
]
PLAIN = {"smoothing": False, "clipping": False, "errorFeedback": False}
RECIPES = {
    "w4a16": {"scheme": "w4a16"},
    "w4a16-plain": {"scheme": "w4a16", **PLAIN},
    "w4a8": {"scheme": "w4a8", "format": "slimquant"},
    "w4a8-plain": {"scheme": "w4a8", "format": "slimquant", **PLAIN},
    "fp8-static": {"scheme": "fp8-static"},
    "int8-static": {"scheme": "int8-static"},
    "int8-dynamic": {"scheme": "int8-dynamic"},
    "int8-pdmix": {"scheme": "int8-pdmix", "format": "ascend"},
    "fp8-dynamic": {"scheme": "fp8-dynamic"},
    "fp8-block": {"scheme": "fp8-block"},
    **{scheme: {"scheme": scheme} for scheme in ("w8a16", "nvfp4", "nvfp4a16", "mxfp4", "mxfp8")},
}
FEW_CHATS = 8


def jobs_of(options):
    """For each kind of rows, the sections of the spec that all of its recipes share."""
    length = {"maxLength": options.tokens}
    return {
        "articles": {
            "dataset": {"uri": str(options.articles.resolve()), "samples": options.samples}
            | length,
            "verification": {"dataset": {"samples": options.held_out} | length},
        },
        "chats": {"dataset": {"uri": str(options.chats.resolve()), "samples": FEW_CHATS}},
    }


def quantization_of(recipe, rows):
    """Plain rounding keeps its 16-bit cache, so the gate must stop it for its weights alone."""
    quantization = RECIPES[recipe]
    if rows == "chats" and "format" not in quantization and not recipe.endswith("-plain"):
        return quantization | {"kvCache": {}}
    return quantization


def calibrate(folder, shared):
    spec = shared | {"calibration": {"collect": "all"}, "output": {"uri": "all"}}
    run_here(write_spec(folder / "job.yaml", spec))


def measure(folder, shared, quantization):
    """All recipes share one output and keep its work, so the source is measured only once."""
    spec = shared | {
        "calibration": {"from": "all/calibration"},
        "quantization": quantization,
        "output": {"uri": "out", "overwrite": True, "keepWork": True},
    }
    try:
        run_here(write_spec(folder / "job.yaml", spec))
    except StageError as error:
        if error.cause.exit_code is ExitCode.FINAL:
            return f"refused: {error}"
        if error.cause not in (Cause.KL_TOO_HIGH, Cause.PERPLEXITY_TOO_HIGH):
            raise
        # A rejected replacement leaves the earlier recipe's report in its place.
        if (folder / "out/work/next/report.json").exists():
            return describe(report_in(folder / "out/work/next"))
    return describe(report_in(folder / "out"))


def describe(report):
    method = report["method"]
    return (
        f"KL {report['kl']:.4f} (limit {method['maxKl']}), "
        f"perplexity {report['perplexity'] / report['basePerplexity'] - 1:+.1%} "
        f"(limit {method['maxPerplexityIncrease']:.0%}), "
        f"top-1 agreement {report['top1Agreement']:.1%}, on {method['tokens']} tokens, "
        f"{'emulated' if method['emulated'] else 'served'}: "
        f"{'passes' if report['passed'] else 'fails'}"
    )


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("articles", type=Path)
    parser.add_argument("--chats", type=Path, default=ROOT / "examples/laptop/prompts.jsonl")
    parser.add_argument("--model", action="append", help="an hf:// URI or an absolute path")
    parser.add_argument("--rows", action="append", choices=["articles", "chats"])
    parser.add_argument("--recipe", action="append", choices=RECIPES)
    parser.add_argument("--samples", type=int, default=8, help="articles to calibrate on")
    parser.add_argument("--held-out", type=int, default=3, help="articles to measure on")
    parser.add_argument("--tokens", type=int, default=512, help="tokens of each article")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    jobs = jobs_of(options)
    for model in options.model or MODELS:
        for rows in options.rows or jobs:
            engine = SMALL_ENGINE | {"maxBatchedTokens": 1024}
            shared = jobs[rows] | {"model": {"uri": model}, "engine": engine}
            with tempfile.TemporaryDirectory() as name:
                calibrate(Path(name), shared)
                for recipe in options.recipe or RECIPES:
                    found = measure(Path(name), shared, quantization_of(recipe, rows))
                    print(f"{Path(model).name}, {rows}, {recipe}: {found}", flush=True)


if __name__ == "__main__":
    main()
