"""Measures how busy 16 simulated ranks of uneven speed stay, on units of uneven length.

Usage: python -m benchmarks.dispatch [--seeds 100]
"""

import argparse
import random

from quantcal_worker.planning.units import cut_into_units
from tests.support.simulation import SimulatedPool

RANKS = 16


def busy_share(samples, seed):
    """Runs rows of 1,024 to 16,384 tokens, on ranks of which the fastest is twice the slowest."""
    generator = random.Random(seed)
    lengths = [generator.randint(1024, 16384) for _ in range(samples)]
    pool = SimulatedPool([1 + rank / (RANKS - 1) for rank in range(RANKS)])
    pool.work_through(cut_into_units(lengths, batch_tokens=16384, searched=64))
    return sum(pool.busy) / (RANKS * pool.now)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    seeds = range(parser.parse_args(arguments).seeds)
    for count in (128, 256, 512):
        shares = [busy_share(count, seed) for seed in seeds]
        mean = sum(shares) / len(shares)
        print(f"{count:>5} samples: {mean:.1%} on average, {min(shares):.1%} at worst")


if __name__ == "__main__":
    main()
