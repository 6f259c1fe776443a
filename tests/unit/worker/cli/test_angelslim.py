"""AngelSlim's flat configs. The expected specs follow from what its tools do."""

import json
import os
import subprocess

import pytest
import yaml

from tests.support.jobs import QUANTCAL, load_spec

PATHS = {"model_path": "/m", "ptq_data_path": "/d.jsonl", "output_dir": "/stats"}
BOTH_STAGES = PATHS | {"output_fp8_hf_path": "/fp8"}
SECOND_STAGE = {
    "input_bf16_hf_path": "/m",
    "input_vllm_ac_json_path": "/stats",
    "output_fp8_hf_path": "/fp8",
}
FULL = """
model_path: /m
ptq_data_path: /d.jsonl
output_dir: /stats/     # the JSON files
output_fp8_hf_path: /fp8
tp_size: 16
dp-size: 2
batch_size: 4
num_samples: 256
max_length: 8192
distributed_executor_backend: ray
skip_weight_loading: false
enable_mtp: true
ray_address:
kv_granularity: per-head
search_kv_scale: true
search_kv_min_multiplier: 5e-1
search_kv_max_multiplier: 8
block_size: [-1, -1]
num_workers: 4
k_scheme: dynamic
v_scheme: static
quant_k_granularity: per-head
quant_v_granularity: per-head
"""


@pytest.fixture
def config(tmp_path):
    def write(keys):
        path = tmp_path / "configs" / "My_Config.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(keys if isinstance(keys, str) else yaml.safe_dump(keys))
        return path

    return write


@pytest.fixture
def converted(config, quantcal):
    def convert(keys):
        result = quantcal("convert", config(keys))
        assert result.exit_code == 0, result.stderr
        return yaml.safe_load(result.stdout)["spec"]

    return convert


def test_a_config_of_both_stages_becomes_a_job_that_means_the_same(config, quantcal, tmp_path):
    result = quantcal("convert", config(FULL))

    job = yaml.safe_load(result.stdout)
    search = {"samples": 64, "minMultiplier": 0.5, "maxMultiplier": 8, "steps": 50}
    assert job["metadata"] == {"name": "my-config"}
    assert job["spec"] == {
        "model": {"uri": "/m"},
        "dataset": {"uri": "/d.jsonl", "samples": 256, "maxLength": 8192},
        "parallelism": {"dataParallel": 2, "tensorParallel": 16, "placementStrategy": "PACK"},
        "calibration": {"mtp": "enabled", "kvCache": {"granularity": "per-head", "search": search}},
        "quantization": {
            "scheme": "fp8-static",
            "format": "angelslim",
            "kvCache": {"k": "dynamic", "v": "static"},
            "parallelism": 4,
        },
        "output": {"uri": "/stats/.quantcal", "calibrationUri": "/stats", "modelUri": "/fp8"},
    }
    assert "no meaning here: batch_size, distributed_executor_backend\n" in result.stderr
    (tmp_path / "job.yaml").write_text(result.stdout)
    assert load_spec(tmp_path / "job.yaml") == load_spec(config(FULL))


def test_a_misspelt_key_is_named_with_the_nearest_right_one(config, quantcal):
    assert (
        "tp_szie (did you mean tp_size?)"
        in quantcal("convert", config(PATHS | {"tp_szie": 2})).stderr
    )


def test_a_reader_that_has_gone_causes_no_traceback(config):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        done = subprocess.run(
            [*QUANTCAL, "convert", config(PATHS)],
            stdout=closed,
            stderr=subprocess.PIPE,
            check=False,
        )

    assert (done.returncode, done.stderr) == (0, b"")


def test_absent_keys_take_angelslim_s_defaults(converted):
    spec = converted(PATHS)

    assert spec["calibration"] == {"mtp": "disabled", "kvCache": {"granularity": "per-tensor"}}
    assert "quantization" not in spec


@pytest.mark.parametrize(
    "keys",
    [
        SECOND_STAGE,
        BOTH_STAGES | {"ptq_data_path": None},
        BOTH_STAGES | {"output_dir": "/other", "input_vllm_ac_json_path": "/stats"},
    ],
)
def test_statistics_that_exist_are_not_collected_again(converted, keys):
    spec = converted(keys)

    assert (spec["model"], spec["calibration"]) == ({"uri": "/m"}, {"from": "/stats"})
    assert spec["output"] == {"uri": "/fp8/.quantcal", "modelUri": "/fp8"}
    assert "dataset" not in spec


def test_paths_start_at_the_current_directory(converted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models/tiny").mkdir(parents=True)
    keys = PATHS | {"output_dir": "stats", "input_vllm_ac_json_path": "./stats/"}

    spec = converted(keys | {"model_path": "models/tiny"})
    assert spec["model"]["uri"] == f"{tmp_path}/models/tiny"
    assert spec["output"]["calibrationUri"] == f"{tmp_path}/stats"
    assert converted(keys | {"model_path": "org/tiny"})["model"]["uri"] == "hf://org/tiny"


STATIC = {"k": "static", "v": "static"}


@pytest.mark.parametrize(
    ("keys", "kv_cache"),
    [
        ({}, STATIC),
        ({"kv_granularity": "none", "search_kv_scale": True}, None),
        ({"quant_k_granularity": "none", "quant_v_granularity": "none"}, None),
        ({"quant_k_granularity": "per-tensor"}, STATIC | {"kGranularity": "per-tensor"}),
        (
            {"kv_granularity": "none", "k_scheme": "dynamic", "v_scheme": "dynamic"},
            {"k": "dynamic", "v": "dynamic"},
        ),
    ],
)
def test_the_kv_keys_decide_which_scales_are_written(converted, keys, kv_cache):
    assert converted(BOTH_STAGES | keys)["quantization"].get("kvCache") == kv_cache


def test_statistics_without_kv_ranges_give_no_kv_scales(converted, tmp_path):
    (tmp_path / "activation_stats.json").write_text("{}")

    spec = converted(SECOND_STAGE | {"input_vllm_ac_json_path": str(tmp_path)})
    assert "kvCache" not in spec["quantization"]


def test_blocks_become_the_block_scheme(converted):
    quantization = converted(BOTH_STAGES | {"block_size": [128, 128]})["quantization"]

    assert (quantization["scheme"], quantization["format"]) == ("fp8-block", "fp8")


def test_a_dry_run_writes_no_checkpoint(converted):
    spec = converted(BOTH_STAGES | {"skip_weight_loading": True})

    assert spec["engine"] == {"dummyWeights": True}
    assert "quantization" not in spec


@pytest.mark.parametrize(
    ("width", "strategy", "node"), [(12, "PACK", 6), (16, "STRICT_PACK", 16), (16, "PACK", None)]
)
def test_any_replica_fits_its_nodes(converted, width, strategy, node):
    spec = converted(PATHS | {"tp_size": width, "placement_strategy": strategy})

    assert spec["parallelism"].get("gpusPerNode") == node


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (PATHS | {"tp_size": "two"}, "tp_size: Input should be a valid integer"),
        (PATHS | {"enable_mtp": "false"}, "enable_mtp: Input should be a valid boolean"),
        (PATHS | {"kv_granularity": "head"}, "kv_granularity: Input should be 'none'"),
        (PATHS | {"model_path": None}, "model_path is required"),
        (PATHS | {"output_dir": ""}, "output_dir is required"),
        (PATHS | {"ptq_data_path": None}, "set ptq_data_path to calibrate"),
        (BOTH_STAGES | {"input_bf16_hf_path": "/other"}, "only with its own statistics"),
        (BOTH_STAGES | {"block_size": [64, 64]}, "block_size must be"),
        (BOTH_STAGES | {"block_size": [128, 128], "k_scheme": "dynamic"}, "needs a block_size"),
        (BOTH_STAGES | {"quant_v_granularity": "none"}, "v_scheme is static, but has no scales"),
        ({"model": {"model_path": "/m"}, "compression": {}}, "at its top level"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_is_refused_in_words(config, quantcal, keys, words):
    result = quantcal("convert", config(keys))

    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


def test_plan_takes_a_config(config, quantcal, model, rows, tmp_path):
    paths = {"model_path": model, "ptq_data_path": rows, "output_dir": tmp_path / "stats"}
    keys = {key: str(path) for key, path in paths.items()}

    result = quantcal("plan", "--json", config(keys | {"num_samples": 3}))
    assert json.loads(result.stdout)["samples"] == 3


def test_run_takes_the_ray_address_and_verbose_from_it(config, quantcal, monkeypatch):
    calls, variables = [], {}
    monkeypatch.setattr("quantcal_worker.stages.pipeline.run", lambda *given: calls.append(given))
    monkeypatch.setattr("os.environ", variables)
    path = config(PATHS | {"ray_address": "head:6379", "verbose": True})

    quantcal("run", path)
    quantcal("run", path, "--ray-address", "other:6379")
    assert [address for _, address in calls] == ["head:6379", "other:6379"]
    assert variables["VLLM_LOGGING_LEVEL"] == "INFO"


@pytest.mark.parametrize("command", ["plan", "run"])
def test_a_ray_address_of_auto_is_refused_before_anything_is_read(config, quantcal, command):
    result = quantcal(command, config(PATHS | {"ray_address": "auto"}))

    assert result.exit_code == 2
    assert "must be HOST:PORT, such as head:6379, not auto" in result.stderr
