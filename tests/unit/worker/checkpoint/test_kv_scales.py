import pytest

from quantcal_worker.stages.quantize import quantize
from tests.support.models import write_tiny_model
from tests.support.stored import prepare_and_merge
from tests.support.written import PLAIN, Written, small_job

BLOCKS = [f"model.layers.{layer}.self_attn" for layer in range(3)]


def scales_of(block, side):
    """Of each head. They differ everywhere, and are exact in bfloat16."""
    first = (1 + BLOCKS.index(block) + 8 * (side == "v")) / 64
    return [first, 4 * first]


@pytest.fixture
def checkpoint(tmp_path):
    def write(granularity, form, **kv_cache):
        model = write_tiny_model(tmp_path / "source", "hy3")
        sections = {"calibration": {"kvCache": {"granularity": granularity}}}
        settings = PLAIN | {"scheme": "fp8-static", "format": form, "kvCache": kv_cache}

        def amax(site):
            block = site.replace(".mtp_block", "").partition(".attn.")[0]
            heads = scales_of(block, "k" if site.endswith("k_cache") else "v")
            return [448 * each for each in (heads if granularity == "per-head" else heads[1:])]

        quantize(prepare_and_merge(small_job(tmp_path, model, sections, **settings), amax))
        return Written(model, tmp_path / "out" / "model")

    return write


def found(written):
    return {name: scale.flatten().tolist() for name, scale in written.decoded.kv_scales.items()}


@pytest.mark.parametrize("form", ["compressed-tensors", "fp8"])
def test_each_layer_has_its_own_kv_scales(checkpoint, form):
    assert found(checkpoint("per-tensor", form)) == {
        f"{block}.{side}_scale": scales_of(block, side)[1:] for block in BLOCKS for side in "kv"
    }


def test_each_head_has_its_own_kv_scales(checkpoint):
    assert found(checkpoint("per-head", "compressed-tensors")) == {
        f"{block}.{side}_scale": scales_of(block, side) for block in BLOCKS for side in "kv"
    }


def test_one_scale_for_all_heads_is_the_largest(checkpoint):
    written = checkpoint("per-head", "fp8", kGranularity="per-tensor", vGranularity="per-tensor")
    assert found(written)[f"{BLOCKS[1]}.v_scale"] == [max(scales_of(BLOCKS[1], "v"))]


def test_the_angelslim_layout_has_its_own_file_names_and_config(checkpoint):
    written = checkpoint("per-head", "angelslim", k="dynamic")
    assert found(written) == {f"{block}.v_cache.scale": scales_of(block, "v") for block in BLOCKS}
    index = written.document("model.safetensors.index.json")
    assert {index["weight_map"][name] for name in found(written)} == {"kv_cache_scales.safetensors"}
    config = written.document()
    expected = {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"}
    assert config["quantization_config"].items() >= expected.items()
    dynamic = {"dtype": "fp8_e4m3", "scheme": "dynamic", "granularity": "per_token_per_head"}
    static = {"dtype": "fp8_e4m3", "scheme": "static", "granularity": "per_head"}
    assert config["attn_quant_config"] == {
        "kv_cache_quant": {"dtype": "fp8_e4m3", "k_quant": dynamic, "v_quant": static},
        "q_quant": dynamic,
    }
