"""Writes job files, runs them as a user would, and reads what they leave."""

import json
import os
import sys

import yaml

from quantcal_worker.cli.jobfile import load_job
from tests.support import commands, ray_nodes
from tests.support.isolation import isolated
from tests.support.rows import write_token_rows

QUANTCAL = [sys.executable, "-m", "quantcal_worker"]
ENGINE_SET = ("CUDA_VISIBLE_DEVICES", "LD_PRELOAD", "QUANTCAL_DEVICE", "TRITON_INTERPRET", "VLLM_")

# With batches of 64 tokens: a one-token sample, one that is run in chunks, and several units.
LENGTHS = [40, 17, 64, 100, 3, 1, 55, 30, 60, 61, 20, 9, 64, 33, 31, 50, 62, 12, 48, 57]
SEARCHED = 5
SEARCH = {"samples": SEARCHED, "minMultiplier": 0.3, "maxMultiplier": 4, "steps": 20}


def write_job(folder, model, rows, /, **sections):
    """The output is `folder`/out. Each of `sections` updates that section of the spec.

    Verification starts two more engines, and is off unless it is among them. A few token ids are
    too little for the gate, so such a job gets a small dataset to verify on, unless it has a
    `verification.dataset.uri` of its own, which may be None.
    """
    spec = {
        "model": {"uri": str(model)},
        "dataset": {"uri": str(rows), "samples": len(LENGTHS)},
        "engine": {"device": "cpu", "maxBatchedTokens": 64},
        "verification": {"enabled": "verification" in sections},
        "output": {"uri": "out"},
    }
    for name, fields in sections.items():
        spec[name] = spec.get(name, {}) | fields
    held_out = spec["verification"].get("dataset", {})
    if spec["verification"]["enabled"] and "uri" not in held_out and _is_tiny(folder / rows):
        folder.mkdir(parents=True, exist_ok=True)
        named = write_token_rows(folder / "gate-rows.jsonl", LENGTHS, seed=99)
        spec["verification"]["dataset"] = {"uri": str(named), "samples": len(LENGTHS)} | held_out
    return write_spec(folder / "job.yaml", spec)


def _is_tiny(rows):
    """Whether the file holds token ids, and under about 2,000 of them."""
    small = rows.is_file() and rows.stat().st_size < 10_000
    return small and rows.read_bytes().startswith(b'{"input_ids"')


def write_spec(path, spec):
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {"apiVersion": "quantcal.dev/v1alpha1", "kind": "CalibrationJob", "spec": spec}
    path.write_text(yaml.safe_dump(document))
    return path


def load_spec(job):
    return load_job(job).spec


def run_here(job):
    """Runs a job in this process, which imports vLLM only once, and returns the output folder."""
    from quantcal_worker.stages.pipeline import run

    run(load_spec(job))
    return job.parent / "out"


def run_command(*arguments, prefix=(), program=QUANTCAL):
    # As in a user's shell: without the variables that engines in this process have set.
    env = {name: value for name, value in os.environ.items() if not name.startswith(ENGINE_SET)}
    return commands.run([*prefix, *program, *arguments], env=env, timeout=None)


def artifact(output, name):
    return json.loads((output / "calibration" / name).read_text())


def report_in(output):
    return json.loads((output / "report.json").read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def without_lock(folder):
    """Returns the `contents` of a folder but for its lock and its card, which name the job."""
    return {n: data for n, data in contents(folder).items() if n[0] != "." and n != "README.md"}


def run_on_ray(path, *nodes):
    """Runs a job on a Ray cluster of these nodes and a head with no resources."""
    cluster = [*isolated(), sys.executable, ray_nodes.__file__, *nodes, "--"]
    result = run_command("run", path, "--ray-address", ray_nodes.ADDRESS, prefix=cluster)
    assert "is lost" not in result.stderr
    return path.parent / "out"
