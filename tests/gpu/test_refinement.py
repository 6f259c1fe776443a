"""On a GPU the layers run in bfloat16, and the turns in Triton."""

import pytest
import torch

from tests.support.jobs import without_lock
from tests.support.models import write_tiny_model
from tests.support.modern import MODERN, write_modern_model
from tests.support.refining import divergence, written


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *((family, "w4a16") for family in ("llama", "hy3", "llama4", "gemma3_text", "qwen3_next")),
        ("llama", "nvfp4a16"),
        ("hy3", "mxfp4"),
    ],
)
def test_refining_lessens_the_divergence_and_repeats_its_bytes(tmp_path, family, scheme):
    write = write_modern_model if family in MODERN else write_tiny_model
    source, settings = write(tmp_path / "source", family), {"scheme": scheme, "device": "cuda"}
    rounded = written(tmp_path / "plain", source, "disabled", errorFeedback=False, **settings)
    first, second = (written(tmp_path / name, source, smoothing=True, **settings) for name in "ab")
    assert without_lock(first) == without_lock(second)
    # compressed-tensors expands FP4 to bfloat16, whatever the model's type.
    ours, plain = (divergence(source, each, dtype=torch.bfloat16) for each in (first, rounded))
    assert ours < plain


def test_experts_may_see_no_token(tmp_path):
    source = write_tiny_model(tmp_path / "source", "qwen3_moe")
    rounded = written(tmp_path / "a", source, "disabled", errorFeedback=False, clipping=False)
    refined = written(tmp_path / "b", source, lengths=(3,), device="cuda")
    assert divergence(source, refined) < 1.3 * divergence(source, rounded)
