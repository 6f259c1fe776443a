"""Compares the results of two jobs that should agree, such as one at TP=2 and one at TP=1."""

import numpy as np
import pytest

from tests.support import reference
from tests.support.channels import stored_channel_stats
from tests.support.jobs import artifact, contents


def statistics_files(output):
    """Returns the artifacts' bytes, but for the manifest and the lock, which describe the job."""
    files = contents(output / "calibration")
    assert "activation_stats.json" in files
    return {
        name: data for name, data in files.items() if name != "manifest.json" and name[0] != "."
    }


def assert_same_statistics(split, whole):
    reference.assert_ranges_agree(
        reference.stored_ranges(split), reference.stored_ranges(whole), tolerance=1e-4
    )
    assert reference.stored_counts(split) == reference.stored_counts(whole)
    multipliers = "kv_scale_multipliers_per_head.json"
    assert artifact(split, multipliers) == artifact(whole, multipliers)
    ours, expected = stored_channel_stats(split), stored_channel_stats(whole)
    assert ours.keys() == expected.keys() != set()
    for site, stats in ours.items():
        assert_same_channels(stats, expected[site])


def assert_same_channels(split, whole):
    assert split.tokens.tolist() == whole.tokens.tolist()
    np.testing.assert_allclose(split.mean_square, whole.mean_square, rtol=1e-3)
    if whole.hessian_blocks is not None:
        np.testing.assert_allclose(split.amax, whole.amax, rtol=1e-3)
        # A shard's blocks may be narrower. Each then lies on the diagonal of a wider one.
        width, wider = split.hessian_blocks.shape[1], whole.hessian_blocks.shape[1]
        spans = [slice(first, first + width) for first in range(0, wider, width)]
        overlap = np.array([block[span, span] for block in whole.hessian_blocks for span in spans])
        roots = np.sqrt(whole.mean_square).reshape(-1, width)
        assert (
            abs(split.hessian_blocks - overlap) <= 1e-3 * roots[:, :, None] * roots[:, None]
        ).all()


def assert_same_figures(split, whole):
    """Takes two reports."""
    assert split["kl"] == pytest.approx(whole["kl"], rel=0.1)
    for ours, expected in zip(split["losses"], whole["losses"], strict=True):
        assert ours["share"] == pytest.approx(expected["share"], rel=0.1)
