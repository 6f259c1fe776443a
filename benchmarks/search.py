"""The search's KL against other mixes of the same size, and the size that it finds for a limit.

    python -m benchmarks.search ARTICLES.jsonl [--no-peer] [--bits 5] [--max-kl 0.03] [--model M]

The rows and the measure are those of `benchmarks.accuracy`. One mix gives the larger scheme to the
first and last layers, and the search gets its very size. The peer's is auto-round's own search,
which is run for w4a16 and on the usual rows.
"""

import argparse
import tempfile
from itertools import takewhile
from pathlib import Path

from benchmarks import peers
from benchmarks.accuracy import Runs, peer
from benchmarks.accuracy_peers import AUTO_ROUND
from benchmarks.divergence import Subject, log_probabilities, mean_kl
from benchmarks.workloads import DEVICE
from quantcal_api.schemes import PRESETS
from quantcal_worker.engine import environment
from quantcal_worker.model.names import layer_number
from quantcal_worker.stages.check import check
from tests.support import reference
from tests.support.jobs import load_spec


def layout_of(runs, scheme, **settings):
    return check(load_spec(runs.job(scheme, settings)), is_dry_run=True).layout


def ends_first(small, large, most_bytes):
    """Returns the modules nearest to either end of the model that fit in the larger scheme."""
    last = max(map(layer_number, small.module_weights))
    size = small.size_bytes

    def fits(name):
        nonlocal size
        size += large.module_bytes[name] - small.module_bytes[name]
        return size <= most_bytes

    by_distance = sorted(
        small.module_weights, key=lambda n: min(layer_number(n), last - layer_number(n))
    )
    return list(takewhile(fits, by_distance))


def described(label, kl, report):
    rounds = f", from round {len(report['search']['rounds'])}" if report["search"] else ""
    bits = report["checkpoint"]["bitsPerWeight"]
    return f"{label}: {kl:.4f} at {bits:.3f} bits a weight{rounds}. verify found {report['kl']:.4f}"


def ours(runs, scheme, bits, max_kl, refine):
    larger = PRESETS[scheme].larger[0]
    small = layout_of(runs, scheme)
    large = layout_of(runs, scheme, overrides=[{"match": "layers", "scheme": larger}])
    spare = (bits - small.bits_per_weight) * sum(small.module_weights.values()) / 8
    ends = ends_first(small, large, small.size_bytes + spare)

    def measure(settings, **limits):
        return runs.measure(scheme, settings | {"refine": refine}, **limits)

    by_ends, report = measure({"overrides": [{"match": name, "scheme": larger} for name in ends]})
    print(described("the first and last layers", by_ends, report), flush=True)
    searched, report = measure({"search": {"maxSize": f"{report['checkpoint']['bytes'] / 1000}K"}})
    print(described("the search", searched, report))
    print(f"The search's KL is {searched / by_ends:.2f} of that, and the target is 0.7", flush=True)
    if max_kl:
        found = measure({"search": {}}, maxKl=max_kl)
        print(described(f"the search for a KL of {max_kl:g}", *found), flush=True)
        loaded = log_probabilities(reference.load(runs.checkpoint).to(DEVICE), runs.held_out)
        print(f"As transformers loads it, its KL is {mean_kl(runs.exact, loaded):.4f}", flush=True)
    return searched


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    Subject.add_arguments(parser)
    parser.add_argument(
        "--scheme", choices=["w4a16", "nvfp4", "nvfp4a16", "mxfp4"], default="w4a16"
    )
    parser.add_argument("--bits", type=float, default=5, help="of the mixes that are compared")
    parser.add_argument("--max-kl", type=float, default=0.03, help="0 leaves that search out")
    parser.add_argument("--refine", choices=["auto", "disabled"], default="auto")
    parser.add_argument("--many-rows", action="store_true", help="those of benchmarks.stride")
    peers.add_arguments(parser)
    options = parser.parse_args(arguments)
    environment.configure(DEVICE)  # This must come before transformers imports Triton.
    subject = Subject.of(options)
    with tempfile.TemporaryDirectory() as folder:
        runs = Runs(Path(folder), subject, many_rows=options.many_rows)
        searched = ours(runs, options.scheme, options.bits, options.max_kl, options.refine)
    if options.scheme == "w4a16" and not (options.no_peer or options.many_rows):
        size = f"--mixed-bits={options.bits}"
        theirs = peer(peers.python(options), subject, "w4a16", AUTO_ROUND, size)
        print(f"The search's KL is {searched / theirs:.2f} of that of auto-round's search")


if __name__ == "__main__":
    main()
