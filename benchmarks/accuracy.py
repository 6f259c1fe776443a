"""Each scheme's KL divergence from float32 SmolLM2-135M, with default settings, beside the peer's.

    python -m benchmarks.accuracy ARTICLES.jsonl [--no-peer]

ARTICLES has one `text` in each row, such as the articles of WikiText-2's validation split. vLLM
calibrates once. Each checkpoint is then decoded by the tests' decoder, which shares nothing with
the writer, and run in transformers with its inputs really quantized. The figures of the verify
stage are shown beside those.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.divergence import (
    MODEL,
    log_probabilities,
    mean_kl,
    perplexity,
    source_model,
    split_rows,
)
from tests.support.checkout import UV
from tests.support.commands import run
from tests.support.decoding import decode
from tests.support.jobs import report_in, run_command, write_spec
from tests.support.rows import write_rows

TARGETS = {"fp8-static": 0.0258, "int8-dynamic": 0.012, "int8-static": 0.05, "w4a16": 0.135}


def run_job(folder, name, **sections):
    model = Path(hf_hub_download(MODEL, "config.json")).parent  # As transformers has fetched it.
    spec = {"model": {"uri": str(model)}, "output": {"uri": name}, **sections}
    run_command("run", "--overwrite", write_spec(folder / "job.yaml", spec))
    return folder / name


def as_served(checkpoint):
    decoded, model = decode(checkpoint), source_model()
    missing, surplus = model.load_state_dict(decoded.state, strict=False)
    assert (missing, surplus) == (["lm_head.weight"], []), "only the tied head is not stored"
    decoded.round_inputs_of(model)
    return model


def ours(folder, articles):
    calibration, held_out = split_rows(articles)
    write_rows(folder / "rows.jsonl", calibration)
    write_rows(folder / "held-out.jsonl", held_out)
    dataset = {"uri": "rows.jsonl", "samples": len(calibration)}
    engine = {"maxBatchedTokens": 2048, "gpuMemoryUtilization": 0.3}
    exact = log_probabilities(source_model(), held_out)
    run_job(folder, "all", dataset=dataset, engine=engine, calibration={"collect": "all"})
    for scheme, target in TARGETS.items():
        output = run_job(
            folder,
            "out",
            engine=engine,
            calibration={"from": "all/calibration"},
            quantization={"scheme": scheme},
            verification={"dataset": {"uri": "held-out.jsonl", "samples": len(held_out)}},
        )
        served = log_probabilities(as_served(output / "model"), held_out)
        report = report_in(output)
        yield (
            f"quantcal {scheme}: {mean_kl(exact, served):.4f}, for a target of {target}, and "
            f"perplexity {perplexity(exact, held_out):.2f} to {perplexity(served, held_out):.2f}. "
            f"verify found {report['kl']:.4f}, and {report['basePerplexity']:.2f} to "
            f"{report['perplexity']:.2f}"
        )


def peer(folder, articles):
    overlay = [
        UV,
        "run",
        "--no-project",
        f"--python={sys.executable}",
        "--with=llmcompressor==0.15.0",
    ]
    script = ["python", "-m", "benchmarks.llm_compressor_peer", articles, folder / "peer.json"]
    run([*overlay, *script], timeout=None)
    return json.loads((folder / "peer.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("articles")
    parser.add_argument("--no-peer", action="store_true", help="leave out llm-compressor")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as beside:
        theirs = None if options.no_peer else beside.submit(peer, Path(folder), options.articles)
        for line in ours(Path(folder), options.articles):
            print(line, flush=True)
        for scheme, kl in theirs.result().items() if theirs else ():
            print(f"llm-compressor {scheme}: {kl:.4f}")


if __name__ == "__main__":
    main()
