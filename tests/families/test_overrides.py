"""Each family's loaders find the modules that a mixed checkpoint names."""

import pytest
import torch

from tests.support import reference
from tests.support.family_checks import WITH_DRAFT, FamilyRuns, text_rows
from tests.support.jobs import report_in
from tests.support.modern import MODERN

# Every other layer, so that both dense modules and experts are in each scheme, and the draft too.
SOME_LAYERS = r"re:(mtp|.*layers\.[124])\."


@pytest.fixture(scope="module", params=MODERN)
def runs(request, tmp_path_factory):
    return FamilyRuns(request.param, tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize(
    ("form", "scheme", "other"),
    [("compressed-tensors", "w4a16", "fp8-dynamic"), ("modelopt", "nvfp4a16", "fp8-static")],
)
def test_a_mixed_checkpoint_is_served_and_published(runs, form, scheme, other):
    if form == "modelopt" and "mxfp4" in runs.family:
        pytest.skip("the format cannot hold MXFP4 experts")
    overrides = [{"match": SOME_LAYERS, "scheme": other}]
    output = runs.run(form, {"scheme": scheme, "format": form, "overrides": overrides})

    report = report_in(output)
    assert report["served"]
    assert 0 < report["kl"] < 0.3
    if runs.family in WITH_DRAFT:
        assert 0 < report["draft"]["kl"] < 0.6
    if form == "modelopt" or runs.family in ("gpt_oss_mxfp4", "gemma4_moe", "qwen3_vl_moe"):
        return  # transformers has no loader for these.
    if any("transformers cannot load" in note for note in report["notes"]):
        with pytest.raises((RuntimeError, AttributeError)):
            reference.load(output / "model")
        return
    model, found = reference.load(output / "model", output_loading_info=True)
    assert not found["missing_keys"]
    ids = torch.tensor(text_rows([64], seed=2))
    with torch.no_grad():
        exact, mixed = (
            each(input_ids=ids).logits.float().log_softmax(-1)
            for each in (reference.load(runs.plain), model)
        )
    assert (exact.exp() * (exact - mixed)).sum(-1).mean() < 0.3
