"""The least that any verified job must do, in plain vLLM. `benchmarks.whole_job` runs this.

It loads the source, prefills the rows, copies the weights, and then loads the checkpoint and
prefills the held-out rows. Without --source it only evaluates the checkpoint, for a peer.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.workloads import DEVICE
from tests.support import serving
from tests.support.rows import read_rows

BATCH_ROWS = 8


def prefill(model, rows, **sampling):
    longest = max(map(len, rows))
    arguments = {
        "dtype": "auto" if DEVICE == "cuda" else "float32",
        "max_model_len": longest + 16,
        "max_num_batched_tokens": BATCH_ROWS * longest,
        "max_num_seqs": 2 * BATCH_ROWS,
        "model_loader_extra_config": {},
    }
    if DEVICE == "cuda":
        arguments["kv_cache_memory_bytes"] = 2**33
    with serving.serve(model, DEVICE, **arguments) as llm:
        from vllm import SamplingParams

        settings = SamplingParams(temperature=0, max_tokens=1, detokenize=False, **sampling)
        llm.generate([{"prompt_token_ids": ids} for ids in rows], settings, use_tqdm=False)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--source", nargs=2, type=Path, metavar=("MODEL", "ROWS"))
    options = parser.parse_args(arguments)
    if not options.source:
        prefill(options.checkpoint, read_rows(options.held_out), prompt_logprobs=0)
        return
    source, rows = options.source
    prefill(source, read_rows(rows))
    with tempfile.TemporaryDirectory(dir=source.parent) as copy:
        shutil.copytree(source, copy, dirs_exist_ok=True)
        os.sync()
    prefill(options.checkpoint, read_rows(options.held_out))


if __name__ == "__main__":
    main()
