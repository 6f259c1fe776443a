"""Which limits a job is held to."""

import pytest

from quantcal_api.schemes import PRESETS
from quantcal_api.spec import Spec
from tests.support.specs import MINIMAL_SPEC


def limits_of(scheme, **verification):
    quantization = {"scheme": scheme, "format": PRESETS[scheme].formats[0]}
    sections = {"quantization": quantization, "verification": verification}
    return Spec.model_validate(MINIMAL_SPEC | sections).limits


@pytest.mark.parametrize("scheme", PRESETS)
def test_no_default_lets_perplexity_grow_by_over_a_fifth_or_the_kl_reach_a_half(scheme):
    """MXFP4 alone costs SmolLM2 a third, even when it is refined."""
    limits = limits_of(scheme)

    assert 0 < limits.max_perplexity_increase <= (0.4 if scheme == "mxfp4" else 0.2)
    assert 0 < limits.max_kl < 0.5


@pytest.mark.parametrize("given", [0, 0.5])
def test_a_limit_that_is_given_replaces_only_its_own_default(given):
    kl, increase = PRESETS["w4a16"].limits

    assert limits_of("w4a16", maxKl=given) == (given, increase)
    assert limits_of("w4a16", maxPerplexityIncrease=given) == (kl, given)
