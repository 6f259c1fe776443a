"""`calibration.from`, with our own statistics and with those that AngelSlim's hooks collect."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import yaml

from benchmarks.angelslim_peer import empty_stats, hooks
from tests.support.jobs import contents, without_claim, write_spec
from tests.support.models import (
    EXPERTS,
    HEAD_SIZE,
    KV_HEADS,
    LAYERS,
    write_tiny_model,
    written_tensors,
)
from tests.unit.worker.checkpoint.written import PLAIN
from tests.unit.worker.stored import prepare_and_merge

FP8 = {"scheme": "fp8-static"} | PLAIN
WITH_KV = FP8 | {"kvCache": {}}
RANGE = {"min": -1, "max": 2}


@pytest.fixture
def earlier(job, tmp_path):
    prepare_and_merge(job(quantization=WITH_KV))
    return tmp_path / "out/calibration"


@pytest.fixture
def reusing(tmp_path, model):
    """Writes a job whose output is `tmp_path`/new."""

    def write(folder, model=model, **sections):
        spec = {
            "model": {"uri": str(model)},
            "calibration": {"from": str(folder)},
            "quantization": WITH_KV,
            "verification": {"enabled": False},
            "output": {"uri": "new"},
        }
        return write_spec(tmp_path / "new.yaml", spec | sections)

    return write


@pytest.fixture
def refusal(quantcal):
    def run(path, command="plan"):
        result = quantcal(command, path)
        assert result.exit_code == 2, result.stderr
        return result.stderr

    return run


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


def test_a_copy_of_the_model_gets_the_first_job_s_checkpoint(
    earlier, reusing, quantcal, model, tmp_path
):
    assert quantcal("quantize", tmp_path / "job.yaml").exit_code == 0
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile)
    before = contents(earlier)

    result = quantcal("run", reusing("out/calibration", copy))
    assert result.exit_code == 0, result.stderr
    assert without_claim(tmp_path / "new/model") == without_claim(tmp_path / "out/model")
    assert contents(earlier) == before
    written = sorted(path.name for path in (tmp_path / "new").iterdir())
    assert written == ["model", "report.html", "report.json", "work"]


def test_a_job_that_collected_all_serves_another_scheme(job, reusing, quantcal):
    prepare_and_merge(job(calibration={"collect": "all"}, quantization=FP8))

    result = quantcal("run", reusing("out/calibration", quantization={"scheme": "w4a16"}))
    assert (result.exit_code, "channel statistics" in result.stderr) == (0, False)


def test_a_job_that_collected_only_ranges_cannot_serve_four_bit_weights(earlier, reusing, refusal):
    assert "no channel statistics" in refusal(reusing(earlier, quantization={"scheme": "w4a16"}))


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


def test_the_stages_run_one_by_one(earlier, reusing, quantcal, refusal, tmp_path):
    path = reusing(earlier)
    assert "run `quantcal prepare` first" in refusal(path, "quantize")

    for stage in ("prepare", "calibrate", "merge", "quantize"):
        assert quantcal(stage, path).exit_code == 0
    assert (tmp_path / "new/model/config.json").exists()
    assert not (tmp_path / "new/calibration").exists()


def test_plan_shows_the_checkpoint_and_no_work_for_a_gpu(earlier, reusing, quantcal):
    facts = json.loads(quantcal("plan", "--json", reusing(earlier)).stdout)

    assert (facts["units"], facts["calibrated"]) == (0, True)
    assert 0 < facts["checkpointBytes"] < facts["modelBytes"]
    assert 1 in facts["tensorParallelSizes"]


def tune_values(tensors):
    for name in tensors:
        if name.endswith("v_proj.weight"):
            tensors[name] = tensors[name] * 1.02


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("qwen3", {"edit": tune_values}, "the weights differ"),
        ("qwen3", {"tie_word_embeddings": True}, "names or shapes differ"),
        ("llama", {}, "the architecture differs"),
    ],
)
def test_another_model_is_refused(earlier, reusing, refusal, tmp_path, family, settings, words):
    other = write_tiny_model(tmp_path / "other", family, **settings)

    assert words in refusal(reusing(earlier, other))


def test_statistics_of_dummy_weights_are_refused(earlier, reusing, refusal):
    edit(earlier / "manifest.json", lambda manifest: manifest | {"dummyWeights": True})

    assert "engine.dummyWeights" in refusal(reusing(earlier))


@pytest.mark.parametrize("file", ["activation_stats.json", "statistics.safetensors"])
def test_an_edited_file_is_refused(earlier, reusing, refusal, file):
    (earlier / file).write_bytes((earlier / file).read_bytes() + b" ")

    assert f"{file} is missing or was edited" in refusal(reusing(earlier))


def test_an_unfinished_or_absent_folder_is_refused(earlier, reusing, refusal):
    (earlier / "manifest.json").unlink()

    assert "has not finished" in refusal(reusing(earlier))
    assert "it has no activation_stats.json" in refusal(reusing("nowhere"))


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
        ("activation", lambda e: e | {"model.layers.2.mlp.gate": RANGE}, "they have layer 2"),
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
    assert "they have experts in layer 0" in refusal(reusing(theirs))


def test_statistics_that_change_make_another_run(theirs, moe, reusing, quantcal, refusal):
    path = reusing(theirs, moe)
    assert quantcal("prepare", path).exit_code == 0
    edit(theirs / "activation_stats.json", lambda e: e | {"model.layers.0.self_attn.o_proj": RANGE})

    assert "has changed since the job was planned" in refusal(path, "quantize")
    assert "output.overwrite" in refusal(path, "run")
    assert quantcal("run", path, "--overwrite").exit_code == 0
