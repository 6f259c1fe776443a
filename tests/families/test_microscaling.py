"""Each family's loader takes NVFP4 in both formats, and MXFP8."""

import pytest

from tests.support.family_checks import SCHEMES, WITH_DRAFT, FamilyRuns, image_divergence
from tests.support.jobs import report_in
from tests.support.modern import MODERN


@pytest.fixture(scope="module", params=MODERN)
def runs(request, tmp_path_factory):
    return FamilyRuns(request.param, tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize(
    ("scheme", "form", "most"),
    [
        ("nvfp4", "compressed-tensors", 0.45),
        ("nvfp4", "modelopt", 0.45),
        ("mxfp8", "compressed-tensors", SCHEMES["fp8-static"]),
    ],
)
def test_a_whole_run_is_served_and_published(runs, scheme, form, most):
    if form == "modelopt" and "mxfp4" in runs.family:
        pytest.skip("the format cannot hold MXFP4 experts")
    # MLA takes no KV scales, and GLM's draft takes none under ModelOpt's names.
    has_kv_scales = form == "modelopt" and runs.family not in ("deepseek_v32", "glm4_moe")
    kv_scales = {"kvCache": {}} if has_kv_scales else {}
    quantization = {"scheme": scheme, "format": form} | kv_scales
    # A model with random weights loses more to FP4 inputs than a trained one.
    limits = {"maxKl": most, "maxPerplexityIncrease": 1}
    output = runs.run(f"{scheme}-{form}", quantization, verification=limits)
    report = report_in(output)
    assert report["served"]
    assert 0 < report["kl"] < most
    if runs.family in WITH_DRAFT:
        assert 0 < report["draft"]["kl"] < 2 * most
    if form == "modelopt" and MODERN[runs.family].processor:
        assert image_divergence(output / "model", runs.plain, runs.device) < 2 * most
