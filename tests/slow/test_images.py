"""Rows with images give the same statistics on several replicas, and across devices."""

from tests.engine.comparing import statistics_files
from tests.engine.test_images import vision  # noqa: F401 - a fixture
from tests.support import reference
from tests.support.jobs import run_here, run_on_ray


def test_dp_2_gives_the_same_bytes(vision):  # noqa: F811
    path = vision.job("dp", parallelism={"dataParallel": 2}, calibration={"collect": "all"})
    assert statistics_files(run_on_ray(path, "--num-cpus=2")) == statistics_files(vision.output)


def test_tp_2_gives_the_same_ranges_and_counts(vision):  # noqa: F811
    split, whole = run_here(vision.job("tp", parallelism={"tensorParallel": 2})), vision.output
    ranges = map(reference.stored_ranges, (split, whole))
    reference.assert_ranges_agree(*ranges, tolerance=1e-4)
    assert reference.stored_counts(split) == reference.stored_counts(whole)
