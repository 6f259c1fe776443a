"""Bad input exits 2 with one message that names the cause, and nothing is written."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from tests.support.models import to_fp8_blocks, write_tiny_model
from tests.support.modern import MODERN, write_modern_model

FP8 = {"scheme": "fp8-static"}


@pytest.fixture
def refusal(quantcal, tmp_path):
    def run(job):
        result = quantcal("run", job)
        assert result.exit_code == 2, result.output
        assert not (tmp_path / "out").exists()
        assert "vllm" not in sys.modules
        (message,) = [line for line in result.stderr.splitlines() if not line.startswith("warning")]
        return message

    return run


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"dataset": {"smaples": 3}}, "spec.dataset.smaples: unknown field"),
        ({"dataset": {"max_length": 3}}, "spec.dataset.max_length: unknown field"),
        ({"dataset": {"samples": 0}}, "spec.dataset.samples: Input should be greater"),
        ({"model": {"uri": "nowhere"}}, "/nowhere: it has no config.json"),
        ({"model": {"uri": "ftp://host/model"}}, "use s3://, gs://, az://, pvc:// or a local path"),
        ({"model": {"uri": "pvc://absent/model"}}, "the claim is not mounted"),
        ({"dataset": {"uri": "none.jsonl"}}, "no dataset file at"),
        ({"dataset": {"uri": "source"}}, "no dataset file at"),
        ({"dataset": {"maxLength": 1025}}, "use 1024 or less"),
        ({"parallelism": {"tensorParallel": 3}}, "4 attention heads. These work: 1, 2, 4"),
        ({"parallelism": {"expertParallel": True}}, "the model has no routed experts"),
        ({"engine": {"device": "cuda"}, "parallelism": {"dataParallel": 64}}, "needs 64 GPUs"),
        ({"engine": {"args": {"enable-prefix-caching": True}}}, "remove enable_prefix_caching"),
        ({"engine": {"args": {"load_format": "Dummy"}}}, "use engine.dummyWeights"),
        ({"engine": {"args": {"hf_overrides": {"rms_norm_eps": 1}}}}, "remove hf_overrides"),
        ({"engine": {"args": {"attention_config": {"backend": "hpc_attn"}}}}, "remove HPC_ATTN"),
        ({"calibration": {"mtp": "enabled"}}, "has no num_nextn_predict_layers"),
        ({"model": {"uri": "~nobody9/model"}}, "it has no config.json"),
        ({"engine": {"dummyWeights": True}, "quantization": FP8}, "wrong scales"),
        ({"quantization": FP8 | {"ignore": ["q_proj"]}}, "only part of model.layers.0.self_attn"),
        ({"quantization": FP8 | {"ignore": ["re:.*"]}}, "nothing is left to quantize"),
        ({"quantization": FP8 | {"ignore": ["re:("]}}, "re:( is not a pattern"),
        ({"output": {"modelUri": "source", "overwrite": True}}, "is inside the source model"),
        (
            {
                "calibration": {"kvCache": {"granularity": "per-head"}},
                "quantization": FP8 | {"format": "fp8", "kvCache": {}},
            },
            "the fp8 format cannot hold per-head KV scales",
        ),
    ],
)
def test_a_bad_spec(refusal, job, sections, words):
    assert words in refusal(job(**sections))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"input_ids": [1, 2', "the row is not valid JSON"),
        (b'{"text": "caf\xe9"}', "the row is not UTF-8"),
        (b"[1, 2]", "a row must be a JSON object"),
        (
            b'{"prompt": "hi"}',
            "a row needs `text`, `messages`, `conversations`, `input_ids` or a pair such as "
            "`prompt` and `completion`, but the data has prompt",
        ),
        (b'{"input_ids": [1, 2.5]}', "`input_ids` must be a list of whole numbers"),
        (b'{"input_ids": [1, true]}', "`input_ids` must be a list of whole numbers"),
        (b'{"input_ids": [1, 512]}', "token 512 is outside the model's vocabulary of 512"),
        (b'{"input_ids": [-100]}', "token -100 is outside"),
        (b'{"input_ids": [5], "attention_mask": []}', "`attention_mask` must hold a 0 or a 1"),
        (b'{"input_ids": []}', "the row is empty"),
        (b'{"text": 7}', "`text` must be a string"),
        (b'{"messages": [{"role": "user"}]}', "`messages` must be a list of objects"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(refusal, job, rows, line, words):
    rows.write_bytes(b'{"input_ids": [5]}\n\n' + line)
    assert f"rows.jsonl, line 3: {words}" in refusal(job())


def test_text_without_a_tokenizer(refusal, job, rows):
    rows.write_text('{"text": "hello"}')
    assert "has no tokenizer, so the rows must hold `input_ids`" in refusal(job())


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda weights: weights.write_bytes(weights.read_bytes()[:-9]), "its header describes"),
        (lambda weights: weights.write_text("version https://git-lfs"), "run git lfs pull"),
        (lambda weights: weights.rename(weights.with_suffix(".bin")), "Pickle files are never"),
        (lambda weights: weights.with_name("config.json").write_text("{"), "config.json: Expect"),
    ],
)
def test_a_damaged_model(refusal, job, model, damage, words):
    damage(model / "model.safetensors")
    assert words in refusal(job())


def test_a_shard_that_the_index_lists_is_missing(refusal, job, model):
    index = {"weight_map": {"a": "model.safetensors", "b": "second.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "lacks second.safetensors" in refusal(job())


@pytest.mark.parametrize(
    ("family", "sections", "words"),
    [
        ("deepseek_v3", {"quantization": FP8 | {"kvCache": {}}}, "uses MLA"),
        ("hy3", {"quantization": FP8 | {"ignore": ["experts.1"]}}, "all of these experts or none"),
        (
            "hy3",
            {"quantization": FP8 | {"kvCache": {}}, "calibration": {"mtp": "disabled"}},
            "not calibrated, such as MTP's",
        ),
    ],
)
def test_only_what_needs_a_missing_statistic_is_refused(
    refusal, quantcal, job, model, family, sections, words
):
    write_tiny_model(model, family)
    assert words in refusal(job(**sections))
    assert quantcal("plan", job(**sections | {"quantization": FP8})).exit_code == 0


def test_stacked_experts_of_an_unknown_layout_are_not_quantized(refusal, job, model):
    stack = {"model.layers.0.mlp.experts.gate_up_proj": torch.ones(2, 4, 4)}
    write_tiny_model(model, "qwen3", edit=lambda tensors: tensors.update(stack))
    assert "holds experts in a layout that is not known" in refusal(job(quantization=FP8))


def test_a_cpu_runs_a_block_fp8_model_in_bfloat16_only(refusal, job, model):
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    write_tiny_model(model, "qwen3", edit=to_fp8_blocks, quantization_config=settings)
    assert "in bfloat16 only" in refusal(job(engine={"dtype": "float32"}))


def test_a_model_that_is_quantized_already(refusal, job, model):
    write_tiny_model(model, "qwen3", quantization_config={"quant_method": "awq"})
    assert "is quantized already" in refusal(job())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("spec: [", "not valid YAML"),
        ("", "job.yaml: "),
        ("spec: {}\nspec: {}", "line 2 repeats `spec`"),
        ("spec:\n  quantization:\n", "line 2: write `quantization: {}`"),
        ("a: 2026-02-30", "not valid YAML"),
    ],
)
def test_a_job_file_that_is_no_job(refusal, tmp_path, text, words):
    (tmp_path / "job.yaml").write_text(text)
    assert words in refusal(tmp_path / "job.yaml")


def test_the_outcome_file_holds_the_message_within_the_limit_of_kubernetes(
    quantcal, job, rows, tmp_path
):
    rows.write_text(json.dumps({"\x01" * 5000: 1}))
    result = quantcal("prepare", job(), "--outcome-file", tmp_path / "outcome")
    assert result.exit_code == 2
    assert (tmp_path / "outcome").stat().st_size < 4096
    failure = json.loads((tmp_path / "outcome").read_text())["failure"]
    assert failure["cause"] == "InvalidDataset"
    assert "rows.jsonl, line 1" in failure["message"]


def test_an_outcome_file_with_no_folder_is_refused_before_the_stage(quantcal, job, tmp_path):
    result = quantcal("prepare", job(), "--outcome-file", tmp_path / "absent/outcome")

    assert (result.exit_code, "needs a folder at" in result.stderr) == (2, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "sections", "words"),
    [
        ("gpt_oss_mxfp4", {"quantization": FP8}, "verification.args: {moe_backend: marlin}"),
        (
            "gpt_oss_mxfp4",
            {"quantization": FP8, "verification": {"args": {"moe_backend": "triton"}}},
            "misread these MXFP4 experts",
        ),
        (
            "gpt_oss_mxfp4",
            {
                "quantization": FP8 | {"format": "fp8"},
                "verification": {"args": {"moe-backend": "marlin"}},
            },
            "cannot hold the MXFP4 experts",
        ),
        ("llama4", {"quantization": {"scheme": "fp8-block"}}, "reorders the rows of q and k"),
        (
            "glm4_moe",
            {"quantization": FP8 | {"format": "angelslim", "kvCache": {}}},
            "cannot read angelslim's KV scales",
        ),
        ("qwen3_next", {"parallelism": {"tensorParallel": 4}}, "linear_num_key_heads of 2"),
        ("nemotron_h", {"parallelism": {"tensorParallel": 4}}, "n_groups of 2"),
    ],
)
def test_what_vllm_cannot_do_with_a_family(refusal, job, modern_model, family, sections, words):
    assert words in refusal(job(model={"uri": str(modern_model(family))}, **sections))


@pytest.mark.parametrize("form", ["compressed-tensors", "fp8"])
def test_experts_with_no_gate_must_fill_their_blocks(refusal, job, tmp_path, monkeypatch, form):
    recipe = MODERN["nemotron_h"]
    widths = {"moe_intermediate_size": 192, "num_key_value_heads": 4}
    monkeypatch.setitem(MODERN, "nemotron_h", replace(recipe, config=recipe.config | widths))
    source = {"uri": str(write_modern_model(tmp_path / "wider", "nemotron_h"))}
    message = refusal(job(model=source, quantization={"scheme": "fp8-block", "format": form}))
    assert "up_proj would have 192 outputs on each GPU, not a multiple of 128" in message
