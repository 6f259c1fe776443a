"""How much of a slow download the calibrate and verify stages hide behind their other work.

    python -m benchmarks.fetching [--layers 24] [--rate 32] [--tiny]

The source and the output are in MinIO, and each stage runs in a new process with an empty cache. It
runs once with no limit, and once through a line of --rate MiB/s.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.whole_job import seconds
from benchmarks.workloads import DEVICE, TINY_LLAMA, write_llama
from quantcal_api.spec import Storage
from quantcal_worker.storage import Folder
from tests.storage import minio
from tests.support.commands import run
from tests.support.jobs import QUANTCAL, write_job
from tests.support.rows import write_token_rows
from tests.support.slow_line import slow_line

WIDTH = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
TIMED = ("calibrate", "verify")


def time_stages(folder, storage, line, rate):
    """Returns the seconds and the MiB of each timed stage."""
    job = write_job(
        folder,
        "s3://models/source",
        write_token_rows(folder / "rows.jsonl", [16]),
        dataset={"samples": 1},
        engine={"device": DEVICE},
        quantization={"scheme": "fp8-static"},
        verification={"dataset": {"samples": 1}, "maxKl": 1},
        output={"uri": f"s3://models/out-{rate}"},
        storage=storage,
    )
    found = {}
    for stage in ("prepare", "calibrate", "merge", "quantize", "verify"):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        if stage not in TIMED:
            run([*QUANTCAL, stage, job], timeout=None)
            continue
        with line.limited_to(rate and rate * 2**20):
            found[stage] = seconds(*QUANTCAL, stage, job), line.downloaded / 2**20
    return found


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--rate", type=float, default=32, help="in MiB/s")
    parser.add_argument("--tiny", action="store_true", help="a narrow model")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as name:
        folder, config = Path(name), TINY_LLAMA if options.tiny else TINY_LLAMA | WIDTH
        os.environ.update(
            AWS_ACCESS_KEY_ID=minio.KEY_ID,
            AWS_SECRET_ACCESS_KEY=minio.SECRET,
            QUANTCAL_CACHE_DIR=str(folder / "cache"),
        )
        with minio.minio(folder) as server, slow_line(server.port) as line:
            server.request("PUT", "/models")
            endpoint = f"https://127.0.0.1:{line.port}"
            storage = {"endpoint": endpoint, "caBundle": server.ca_file.read_text()}
            bucket = Folder.open("s3://models/source", Storage.model_validate(storage))
            for file in write_llama(folder / "source", config, options.layers).iterdir():
                bucket.write(file.name, file.read_bytes())
            fast, slow = (time_stages(folder, storage, line, each) for each in (None, options.rate))
    for stage in TIMED:
        (alone, _), (taken, size) = fast[stage], slow[stage]
        download = size / options.rate
        print(
            f"{stage} on {DEVICE}: {alone:.1f} s with no limit. Its {size:,.1f} MiB take "
            f"{download:.1f} s on the line, and the stage {taken:.1f} s, which is "
            f"{taken / max(alone, download):.2f}x the longer and {taken / (alone + download):.2f}x "
            "the sum"
        )


if __name__ == "__main__":
    main()
