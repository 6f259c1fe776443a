"""The choice of schemes, against trying every one."""

import random
from itertools import product

import pytest

from quantcal_worker.plan.types import Option, SearchRecord
from quantcal_worker.quantization.search import Frontier, first_round, next_round

OTHER_BYTES = 1000


def record_of(modules, seed=0, unit=1):
    chance, options = random.Random(seed), {}
    for name in map(str, range(modules)):
        size, kl = unit * chance.randint(10, 300), chance.lognormvariate(-6, 1.5)
        options[name] = {
            "small": Option(bytes=size, kl=kl),
            "middle": Option(bytes=2 * size, kl=kl * chance.random()),
            "large": Option(bytes=4 * size, kl=0),
        }
    return SearchRecord(options=options, other_bytes=OTHER_BYTES)


def totals(options):
    return OTHER_BYTES + sum(each.bytes for each in options), sum(each.kl for each in options)


@pytest.mark.parametrize("seed", range(4))
def test_no_other_choice_is_better(seed):
    record = record_of(7, seed)
    every = sorted(map(totals, product(*(own.values() for own in record.options.values()))))
    frontier = Frontier(record)
    for size, kl in every[::97]:
        found = frontier.within_size(size)
        taken = [own[found.schemes.get(name, "small")] for name, own in record.options.items()]
        assert (found.bytes, found.estimate) == pytest.approx(totals(taken))
        assert found.bytes <= size
        assert found.estimate == pytest.approx(min(k for s, k in every if s <= size))
        smallest = min(s for s, k in every if k <= kl)
        assert frontier.within_estimate(kl + 1e-12).bytes == smallest


def test_a_size_limit_holds_to_the_byte_at_the_scale_of_a_large_model():
    frontier = Frontier(record_of(400, unit=10_000_019))
    span = frontier.most_bytes - frontier.least_bytes
    for share in (0, 0.01, 0.5):
        most = frontier.least_bytes + share * span
        assert most - span / 100 <= frontier.within_size(most).bytes <= most
    assert frontier.within_size(frontier.most_bytes).estimate == 0


def play(truth, limit):
    """Returns the rounds of a search whose checkpoints really have a KL of `truth(estimate)`."""
    record = record_of(100)
    wanted = first_round(record, limit, None)
    while wanted:
        kl = truth(wanted.estimate)
        measured = wanted.replace(kl=kl, overshoot=kl / limit, passed=kl <= limit)
        record = record.replace(rounds=[*record.rounds, measured])
        wanted = next_round(record)
    return record.rounds


@pytest.mark.parametrize(
    ("truth", "count"),
    [
        (lambda estimate: estimate, 1),
        (lambda estimate: 2 * estimate, 2),
        (lambda estimate: estimate / 2, 2),
        (lambda estimate: 0.06 + estimate, 3),
    ],
    ids=["right", "too low", "too high", "with a floor"],
)
def test_a_wrong_estimate_is_corrected(truth, count):
    rounds = play(truth, 0.1)

    assert len(rounds) == count
    assert 0.08 < rounds[-1].kl <= 0.1


@pytest.mark.parametrize("second", [0.1005, 0.104, 0.106])
def test_two_narrow_misses_do_not_end_with_a_far_larger_checkpoint(second):
    measured = iter([0.104, second, 0.09])
    first, _, third = play(lambda _: next(measured), 0.1)

    assert 0.55 * first.estimate < third.estimate < 0.8 * first.estimate


def test_a_smaller_checkpoint_that_fails_gives_way_to_the_one_that_passed():
    first, second, third = play(lambda estimate: 0.04 if estimate < 0.1 else 0.2, 0.1)

    assert (second.bytes < first.bytes, second.overshoot > 1) == (True, True)
    assert third == first


@pytest.mark.parametrize("truth", [lambda estimate: 0.2 + estimate, lambda estimate: 0.2])
def test_a_limit_out_of_reach_ends_with_the_most_accurate_checkpoint(truth):
    rounds = play(truth, 0.1)

    assert len(rounds) <= 3
    assert set(rounds[-1].schemes.values()) == {"large"}
    assert len(rounds[-1].schemes) == 100
