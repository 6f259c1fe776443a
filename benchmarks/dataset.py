"""Times the choice of 512 rows from a large dataset and from a small one, each in a new process.

The rows hold token ids, so that no tokenizer is timed. The files are in the page cache if it has
room for them, for `cat` as for us.

Usage: python -m benchmarks.dataset [GIGABYTES] [--tokens 1000]
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROW_TOKENS, SAMPLES, BLOCK_ROWS = 1000, 512, 1024


def block(tokens):
    draw = random.Random(0)
    return [{"input_ids": draw.choices(range(100_000), k=tokens)} for _ in range(BLOCK_ROWS)]


def write_json(path, rows, size):
    opening, separator, closing = ("[", ",", "]") if path.suffix == ".json" else ("", "\n", "")
    text = "".join(json.dumps(row) + separator for row in rows).encode()
    with path.open("wb") as file:
        file.write(opening.encode())
        file.write(text)
        while file.tell() < size:
            file.write(text)
        file.write((json.dumps(rows[0]) + closing).encode())


def write_parquet(path, rows, size):
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist(rows)
    with pyarrow.parquet.ParquetWriter(path, table.schema, use_dictionary=False) as writer:
        writer.write_table(table)
        while path.stat().st_size < size:
            writer.write_table(table)


def choose(path, seed):
    from quantcal_api.spec import Spec
    from quantcal_worker.dataset.samples import read_samples
    from quantcal_worker.model.source import SourceModel

    dataset = {"uri": path, "samples": SAMPLES, "seed": json.loads(seed)}
    spec = Spec(model={"uri": str(Path(path).parent)}, dataset=dataset, output={"uri": "unused"})
    source = SourceModel(spec.model, spec.storage)
    wall, cpu = time.perf_counter(), time.process_time()
    assert len(read_samples(spec, source, spec.dataset, ROW_TOKENS).ids) == SAMPLES
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    # getrusage would count the memory that the parent had when it forked.
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps({"wall": wall, "cpu": cpu, "MiB": peak / 1024}))


def measure(path, seed):
    command = [sys.executable, "-m", "benchmarks.dataset", "--choose", path, json.dumps(seed)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gigabytes", nargs="?", type=float, default=5)
    parser.add_argument("--tokens", type=int, default=ROW_TOKENS, help="in each row")
    options = parser.parse_args(arguments)
    rows = block(options.tokens)
    for suffix, write in {
        "jsonl": write_json,
        "json": write_json,
        "parquet": write_parquet,
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text('{"vocab_size": 100000}')
            small, large = Path(folder, f"small.{suffix}"), Path(folder, f"large.{suffix}")
            write(small, rows, 0)
            write(large, rows, options.gigabytes * 1e9)
            start = time.perf_counter()
            subprocess.run(["cat", large], check=True, stdout=subprocess.DEVNULL)
            print(f"{suffix}: cat takes {time.perf_counter() - start:.2f} s")
            for seed in (None, 1):
                for path in (small, large):
                    taken, size = measure(path, seed), path.stat().st_size / 2**20
                    print(
                        f"  {size:6,.0f} MiB, seed {seed}: {taken['wall']:.2f} s"
                        f", {taken['cpu']:.2f} s of CPU, {taken['MiB']:.0f} MiB",
                        flush=True,
                    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--choose"]:
        choose(*sys.argv[2:])
    else:
        main()
