import pytest

from tests.support import serving
from tests.support.models import token_rows


@pytest.mark.parametrize(
    ("family", "granularity", "form", "arguments"),
    [
        ("llama", "per-tensor", "compressed-tensors", {}),
        ("qwen3", "per-head", "compressed-tensors", {}),
        ("qwen3", "per-tensor", "fp8", {"kv_cache_dtype": "fp8"}),
    ],
)
def test_vllm_serves_the_checkpoint_with_the_scales_that_were_written(
    output, model, family, granularity, form, arguments
):
    folder = output(family, granularity, form) / "model"
    with serving.serve(folder, "cpu", max_logprobs=-1, **arguments) as llm:
        assert llm.llm_engine.vllm_config.cache_config.cache_dtype == "fp8"
        loaded = serving.loaded_scales(llm)
        assert (
            serving.divergences(llm, model(family), token_rows([30, 45, 60], seed=1)).max() < 0.02
        )

    written = serving.written_scales(folder)
    assert len(written) == 2 * (4 + 2)
    assert loaded == written
