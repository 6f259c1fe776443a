"""What the gate makes of measured figures when a job sets no limit."""

import pytest

from quantcal_api.outcome import Accuracy
from quantcal_api.schemes import PRESETS, Limits
from quantcal_worker.verification.evaluations.held_out import (
    Accuracies,
    DraftAcceptance,
    check_limits,
)


def causes(limits, kl, increase, agreement=0.7):
    accuracy = Accuracy(
        kl=kl, perplexity=10 * (1 + increase), base_perplexity=10, top1_agreement=agreement
    )
    result = Accuracies(by_predictor={"model": accuracy})
    return [failure.cause for failure in check_limits(result, limits)]


@pytest.mark.parametrize("scheme", PRESETS)
def test_no_scheme_passes_the_figures_of_plain_4_bit_rounding(scheme):
    """Either figure is enough. They are SmolLM2-135M's, on a few chats.

    Refined MXFP4 costs that model more perplexity, so it must only stop its own unrefined figure.
    """
    increase = 0.73 if scheme == "mxfp4" else 0.23
    assert causes(PRESETS[scheme].limits, 0.5, 0) == ["KlTooHigh"]
    assert causes(PRESETS[scheme].limits, 0, increase) == ["PerplexityTooHigh"]


@pytest.mark.parametrize("limits", [PRESETS["w4a16"].limits, Limits(100, 100)], ids=str)
def test_a_checkpoint_that_hardly_ever_agrees_fails_however_low_its_kl(limits):
    found = [causes(limits, 0.001, 0, agreement) for agreement in (0, 0.05, 0.5)]

    assert found == [["KlTooHigh"], ["KlTooHigh"], []]


@pytest.mark.parametrize(
    ("source", "checkpoint", "found"),
    [(0.8, 0.7, []), (0.8, 0.3, ["DraftCollapsed"]), (0.02, 0, [])],
    ids=["kept", "collapsed", "never of use"],
)
def test_a_draft_whose_tokens_are_no_longer_accepted_fails(source, checkpoint, found):
    sound = Accuracy(kl=0.01, perplexity=10, base_perplexity=10, top1_agreement=0.9)
    result = Accuracies(
        by_predictor={"model": sound, "draft": sound},
        draft_acceptance=DraftAcceptance(source=source, checkpoint=checkpoint),
    )

    assert [each.cause for each in check_limits(result, Limits(1, 1))] == found
