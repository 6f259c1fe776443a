"""Each scheme's KL divergence from float32 SmolLM2-135M, with default settings, beside the peer's.

    python -m benchmarks.accuracy ARTICLES.jsonl [--no-peer] [--schemes NAME ...] [--model M]

ARTICLES has one `text` in each row, such as the articles of WikiText-2's validation split. vLLM
calibrates once. Each checkpoint is then decoded by the tests' decoder, which shares nothing with
the writer, and run in transformers with its inputs really quantized. The figures of the verify
stage are shown beside those.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import peers
from benchmarks.divergence import Subject, log_probabilities, mean_kl, perplexity
from benchmarks.workloads import DEVICE
from quantcal_worker.engine import environment
from tests.support.commands import run
from tests.support.decoding import decode
from tests.support.jobs import report_in, run_here, write_spec
from tests.support.rows import write_rows

TARGETS = {"fp8-static": 0.0258, "int8-dynamic": 0.012, "int8-static": 0.05, "w4a16": 0.135}


def run_job(folder, name, subject, **sections):
    local = Path(subject.model).resolve()
    spec = {
        "model": {"uri": str(local) if local.is_dir() else f"hf://{subject.model}"},
        "engine": {"maxBatchedTokens": 4 * subject.tokens, "gpuMemoryUtilization": 0.3},
        # The schemes share an output and keep its work, so the source is measured only once.
        "output": {"uri": name, "overwrite": True, "keepWork": True},
    }
    run_here(write_spec(folder / "job.yaml", spec | sections))
    return folder / name


def as_served(checkpoint, subject):
    decoded, model = decode(checkpoint), subject.source_model()
    missing, surplus = model.load_state_dict(decoded.state, strict=False)
    tied = ["lm_head.weight"] if model.config.tie_word_embeddings else []
    assert (missing, surplus) == (tied, []), "only a tied head is not stored"
    decoded.round_inputs_of(model)
    return model


def ours(folder, subject, schemes):
    calibration, held_out = subject.split_rows()
    write_rows(folder / "rows.jsonl", calibration)
    write_rows(folder / "held-out.jsonl", held_out)
    dataset = {"uri": "rows.jsonl", "samples": len(calibration)}
    exact = log_probabilities(subject.source_model(), held_out)
    run_job(folder, "all", subject, dataset=dataset, calibration={"collect": "all"})
    for scheme in schemes:
        output = run_job(
            folder,
            "out",
            subject,
            calibration={"from": "all/calibration"},
            quantization={"scheme": scheme},
            verification={"dataset": {"uri": "held-out.jsonl", "samples": len(held_out)}},
        )
        served = log_probabilities(as_served(output / "model", subject), held_out)
        report = report_in(output)
        yield (
            f"quantcal {scheme}: {mean_kl(exact, served):.4f}, for a target of {TARGETS[scheme]}, "
            f"and perplexity {perplexity(exact, held_out):.2f} to "
            f"{perplexity(served, held_out):.2f}. "
            f"verify found {report['kl']:.4f}, and {report['basePerplexity']:.2f} to "
            f"{report['perplexity']:.2f}"
        )


def peer_arguments(subject, schemes, results):
    return [*subject.arguments, f"--results={results}", "--schemes", *schemes]


def peer(python, folder, subject, schemes):
    arguments = peer_arguments(subject, schemes, folder / "peer.json")
    run([*python, "-m", "benchmarks.llm_compressor_peer", *arguments], timeout=None)
    return json.loads((folder / "peer.json").read_text())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    Subject.add_arguments(parser)
    parser.add_argument("--schemes", nargs="+", choices=TARGETS, default=list(TARGETS))
    peers.add_arguments(parser)
    options = parser.parse_args(arguments)
    environment.configure(DEVICE)  # This must come before transformers imports Triton.
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as beside:
        task = Path(folder), Subject.of(options), options.schemes
        theirs = None if options.no_peer else beside.submit(peer, peers.python(options), *task)
        for line in ours(*task):
            print(line, flush=True)
        for scheme, kl in theirs.result().items() if theirs else ():
            print(f"llm-compressor {scheme}: {kl:.4f}")


if __name__ == "__main__":
    main()
