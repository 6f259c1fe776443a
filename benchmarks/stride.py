"""What accuracy loses when the channels' products are taken of only some of the tokens.

    python -m benchmarks.stride ARTICLES.jsonl [--variants default every] [--schemes NAME ...]

It calibrates on the first six rows of each article, which is enough for the default to skip tokens.
The KL is measured as in `benchmarks.accuracy`, on rows that are twice as long. Nothing is refined.
"""

import argparse
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmarks.accuracy import TARGETS, as_served, run_job
from benchmarks.divergence import Subject, log_probabilities, mean_kl
from benchmarks.workloads import DEVICE
from quantcal_worker.engine import environment
from quantcal_worker.planning import units
from tests.support.rows import write_rows

VARIANTS = {"default": nullcontext(), "every": mock.patch.object(units, "with_stride", list)}
SCHEMES = ["fp8-static", "int8-dynamic", "int8-static", "w4a16"]


def measure(folder, subject, schemes):
    rows = subject.many_rows()
    dataset = {"uri": str(write_rows(folder / "rows.jsonl", rows)), "samples": len(rows)}
    # The default batches, since with small ones only the first units would collect products.
    engine = {"gpuMemoryUtilization": 0.3}
    run_job(folder, "all", subject, dataset=dataset, engine=engine, calibration={"collect": "all"})
    _, held_out = replace(subject, tokens=2 * subject.tokens).split_rows()
    exact = log_probabilities(subject.source_model(), held_out)
    unverified = {"calibration": {"from": "all/calibration"}, "verification": {"enabled": False}}
    for scheme in schemes:
        output = run_job(folder, "out", subject, quantization={"scheme": scheme}, **unverified)
        served = log_probabilities(as_served(output / "model", subject), held_out)
        yield scheme, mean_kl(exact, served)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    Subject.add_arguments(parser)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--schemes", nargs="+", choices=TARGETS, default=SCHEMES)
    options = parser.parse_args(arguments)
    environment.configure(DEVICE)  # This must come before transformers imports Triton.
    for variant in options.variants:
        with tempfile.TemporaryDirectory() as folder, VARIANTS[variant]:
            for scheme, kl in measure(Path(folder), Subject.of(options), options.schemes):
                print(f"{variant}, {scheme}: KL {kl:.5f}", flush=True)


if __name__ == "__main__":
    main()
