"""The time and memory of `quantcal quantize` for fp8-static, against copying the source's files.

    python -m benchmarks.quantizer [--layers 30] [--folder DIR] [--tiny]

The source has Llama-3-8B's width and random weights, and the statistics come from random inputs.
It needs about 1.1 GiB of disk for each layer.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.workloads import DEVICE, LLAMA_3_8B, TINY_LLAMA, write_llama
from tests.support.jobs import QUANTCAL, write_job
from tests.support.rows import write_token_rows
from tests.support.stored import prepare_and_merge


def timed(*command):
    """Seconds until what it wrote is on the disk, and its peak resident memory in GiB."""
    os.sync()
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        # Not ru_maxrss, which a child inherits from this process.
        while process.poll() is None:
            fields = Path(f"/proc/{process.pid}/status").read_text().split()
            marks = (fields[fields.index(key) + 1] for key in ("VmHWM:", "VmRSS:") if key in fields)
            peak = max(peak, *map(int, marks), 0)
            time.sleep(0.02)
    assert process.returncode == 0, command
    os.sync()
    return time.perf_counter() - start, peak / 2**20


def measure(folder, config, layers):
    source = write_llama(folder / "source", config, layers)
    rows = write_token_rows(folder / "rows.jsonl", [256])
    engine = {"device": DEVICE, "maxBatchedTokens": 256}
    sections = {
        "engine": engine,
        "dataset": {"samples": 1},
        "quantization": {"scheme": "fp8-static"},
    }
    job = write_job(folder, source, rows, **sections)
    prepare_and_merge(job)

    copying, _ = timed("cp", "-r", "--reflink=never", source, folder / "copy")
    shutil.rmtree(folder / "copy")
    seconds, memory = timed(*QUANTCAL, "quantize", job)
    size = sum(file.stat().st_size for file in source.iterdir()) / 2**30
    print(
        f"{layers} layers, {size:.1f} GiB, on {DEVICE}: {seconds:.1f} s, "
        f"or {seconds / copying:.2f}x the {copying:.1f} s of cp, in at most {memory:.3f} GiB",
        flush=True,
    )
    return memory


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--folder", help="where the files go; by default, the temporary folder")
    parser.add_argument("--tiny", action="store_true", help="a narrow model")
    options = parser.parse_args(arguments)
    if options.layers < 10 or options.layers % 10:
        parser.error("--layers must be a multiple of 10, since a tenth of them is measured too")
    config, peaks = TINY_LLAMA if options.tiny else LLAMA_3_8B, []
    for layers in (options.layers // 10, options.layers):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            peaks.append(measure(Path(folder), config, layers))
    print(f"Ten times the depth takes {peaks[1] / peaks[0]:.3f}x the memory")


if __name__ == "__main__":
    main()
