"""A whole fp8-static job on one GPU with default settings: the time of each stage, and both
models' serving figures.

    python -m benchmarks.whole_job [--layers 32]

The source has Llama-3-8B's shape and random weights, so the accuracy says nothing of a real model.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.workloads import DEVICE, write_llama
from tests.support.jobs import report_in, run_command, write_job
from tests.support.rows import write_token_rows

CALIBRATED, HELD_OUT, TOKENS = 128, 32, 2048


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    layers = parser.parse_args().layers
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = write_job(
            folder,
            write_llama(folder / "source", layers),
            write_token_rows(folder / "rows.jsonl", [TOKENS] * (CALIBRATED + HELD_OUT)),
            dataset={"samples": CALIBRATED},
            engine={"device": DEVICE, "maxBatchedTokens": 16384},
            quantization={"scheme": "fp8-static", "kvCache": {}},
            verification={"serving": {}},
        )
        print(run_command("run", job).stdout)
        report = report_in(folder / "out")
    print(json.dumps({part: report[part] for part in ("stages", "serving")}, indent=2))


if __name__ == "__main__":
    main()
