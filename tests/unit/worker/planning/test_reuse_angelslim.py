"""`calibration.from`, with the statistics that AngelSlim's hooks collect."""

import json
from types import SimpleNamespace

import pytest
import torch
import yaml

from benchmarks.angelslim_peer import empty_stats, hooks
from tests.support.byte_tokenizer import write_tokenizer
from tests.support.families import EXPERTS, HEAD_SIZE, KV_HEADS, LAYERS
from tests.support.models import write_tiny_model, written_tensors
from tests.support.written import PLAIN

FP8 = {"scheme": "fp8-static"} | PLAIN
RANGE = {"min": -1, "max": 2}


@pytest.fixture
def moe(tmp_path):
    return write_tiny_model(tmp_path / "moe", "qwen3_moe")


@pytest.fixture
def theirs(tmp_path):
    """Layer n's inputs run from -448(n + 1) to 1. Expert 0 sees half of that, the last nothing."""
    model = SimpleNamespace(
        _activation_stats={}, _kcache_stats={}, _vcache_stats={}, _moe_activation_stats={}
    )
    for n in range(LAYERS):
        layer = f"model.layers.{n}"
        x = torch.ones(EXPERTS - 1, KV_HEADS * HEAD_SIZE)
        x[:, 0] = -448 * (n + 1)
        x[0, 0] /= 2
        for name in ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate"):
            model._activation_stats |= empty_stats([f"{layer}.{name}"])
            hooks.ActivationHook(f"{layer}.{name}", model._activation_stats)(None, (x,), None)
        attention = f"{layer}.self_attn.attn"
        model._kcache_stats |= empty_stats([attention])
        model._vcache_stats |= empty_stats([attention])
        hook = hooks.KVCacheHook(attention, model._kcache_stats, model._vcache_stats)
        hook(None, (None, x, x), None)
        ids, stats = torch.arange(EXPERTS - 1).reshape(-1, 1), model._moe_activation_stats
        for matmul in ("gate_up_proj", "down_proj"):
            slots = ("", *(f"{expert}." for expert in range(EXPERTS)))
            stats |= empty_stats([f"{layer}.mlp.experts.{slot}{matmul}" for slot in slots])
            hooks.collect_fused_moe_internal_stats(
                matmul, x, ids, EXPERTS, f"{layer}.mlp.experts", stats
            )
    folder = tmp_path / "theirs"
    folder.mkdir()
    (folder / "activation_stats.json").write_text(json.dumps(hooks.get_activation_stats(model)))
    (folder / "moe_expert_stats.json").write_text(json.dumps(hooks.get_moe_stats(model)))
    return folder


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def without(part):
    return lambda entries: {key: value for key, value in entries.items() if part not in key}


def test_an_mtp_layer_is_quantized_only_if_it_has_ranges(reusing, quantcal, tmp_path):
    model, folder = write_tiny_model(tmp_path / "hy3", "hy3"), tmp_path / "theirs"
    mlp = ["gate_up_proj", "down_proj"]
    attention = ["self_attn.qkv_proj", "self_attn.o_proj"]
    sparse = attention + [f"mlp.{part}.{m}" for part in ("experts", "shared_mlp") for m in mlp]
    main = [f"0.{name}" for name in attention + [f"mlp.{m}" for m in mlp]]
    folder.mkdir()

    def draft_type(file, keys):
        (folder / file).write_text(json.dumps({f"model.layers.{key}": RANGE for key in keys}))
        result = quantcal("run", "--overwrite", reusing(folder, model, quantization=FP8))
        assert result.exit_code == 0, result.stderr
        return written_tensors(tmp_path / "new/model")[
            "model.layers.2.self_attn.o_proj.weight"
        ].dtype

    assert draft_type("activation_stats.json", main + [f"1.{n}" for n in sparse]) == torch.bfloat16
    draft = [f"2.mtp_block.{name}" for name in sparse]
    assert draft_type("mtp_activation_stats.json", draft) == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"quantization": None}, "calibration.from needs quantization"),
        ({"calibration": {}}, "dataset is required"),
        ({"output": {"uri": "new", "calibrationUri": "theirs"}}, "remove output.calibrationUri"),
        ({"output": {"uri": "theirs", "overwrite": True}}, "inside calibration.from"),
        ({"output": {"uri": "new", "modelUri": "theirs"}}, "inside calibration.from"),
        ({"calibration": {"from": "theirs", "mtp": "enabled"}}, "no statistics of an MTP layer"),
        ({"quantization": FP8 | {"kvCache": {"vGranularity": "per-head"}}}, "per-tensor ranges"),
        ({"quantization": {"scheme": "int8-dynamic"}}, "`calibration.collect: all`, or set"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused(theirs, moe, reusing, refusal, sections, words):
    assert words in refusal(reusing(theirs, moe, **sections))


def test_angelslim_s_config_and_statistics_give_its_checkpoint(theirs, moe, quantcal, tmp_path):
    write_tokenizer(moe)
    paths = {"model_path": moe, "output_dir": theirs, "output_fp8_hf_path": tmp_path / "fp8"}
    (tmp_path / "flat.yaml").write_text(yaml.safe_dump({k: str(v) for k, v in paths.items()}))

    result = quantcal("prepare", tmp_path / "flat.yaml")
    assert quantcal("quantize", tmp_path / "flat.yaml").exit_code == 0
    assert result.exit_code == 0, result.stderr
    assert "the weights cannot be checked" in result.stderr
    assert f"no token reached {LAYERS} of the experts" in result.stderr
    tensors = written_tensors(tmp_path / "fp8")
    for name, scale in {
        "self_attn.q_proj.input_scale": 2,
        "self_attn.k_cache.scale": 2,
        "mlp.experts.0.down_proj.input_scale": 1,
        f"mlp.experts.{EXPERTS - 1}.down_proj.input_scale": 2,
    }.items():
        assert tensors[f"model.layers.1.{name}"].item() == scale


def test_ranges_alone_are_enough_for_rounding_to_nearest(theirs, moe, reusing, quantcal):
    fp8 = quantcal("run", reusing(theirs, moe, quantization={"scheme": "fp8-static"}))
    assert (fp8.exit_code, "rounded to nearest" in fp8.stderr) == (0, True)

    int8 = reusing(
        theirs, moe, quantization={"scheme": "int8-dynamic"} | PLAIN, output={"uri": "b"}
    )
    assert quantcal("run", int8).exit_code == 0


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        (
            "activation",
            lambda e: e | {"model.layers.2.mlp.gate": RANGE},
            "the statistics have layer 2",
        ),
        ("moe_expert", without("layers.1."), "the model has experts in layer 1"),
        ("moe_expert", without("experts.3."), "has 3 experts"),
        (
            "moe_expert",
            lambda e: e | {"model.layers.0.mlp.experts.4.down_proj": RANGE},
            "has 5 experts",
        ),
        (
            "activation",
            lambda e: e | {"model.layers.0.self_attn.attn.k_cache": {"min": [0], "max": [1]}},
            "has 1 KV heads, and the model has 2",
        ),
        ("activation", without("1.self_attn.o_"), "no range for model.layers.1.self_attn.o_proj"),
        ("activation", without("_cache"), "needs k_cache ranges"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_keys_that_do_not_fit_are_refused(theirs, moe, reusing, refusal, file, change, words):
    edit(theirs / f"{file}_stats.json", change)

    assert words in refusal(reusing(theirs, moe))


def test_a_dense_model_does_not_fit_a_sparse_one_s_keys(theirs, reusing, refusal):
    assert "the statistics have experts in layer 0" in refusal(reusing(theirs))


def test_statistics_that_change_make_another_run(theirs, moe, reusing, quantcal, refusal):
    path = reusing(theirs, moe)
    assert quantcal("prepare", path).exit_code == 0
    edit(theirs / "activation_stats.json", lambda e: e | {"model.layers.0.self_attn.o_proj": RANGE})

    assert "has changed since the job was planned" in refusal(path, "quantize")
    assert "output.overwrite" in refusal(path, "run")
    assert quantcal("run", path, "--overwrite").exit_code == 0
