"""Each algorithm that is skipped, and each weight that stays in 16 bits unasked, is said once."""

import json

import pytest
import torch

from quantcal_worker.model.families import FAMILIES
from quantcal_worker.planning.planner import notes_on_statistics
from quantcal_worker.stages.check import check
from tests.support.families import EXPERTS
from tests.support.jobs import load_spec
from tests.support.models import write_tiny_model
from tests.support.rows import write_token_rows
from tests.support.stored import prepare_and_merge
from tests.support.written import TOKENS, small_job

HEAD = "these linear weights stay in 16 bits by design: lm_head"
INT8, FP8 = {"scheme": "int8-dynamic"}, {"scheme": "fp8-static"}


@pytest.fixture
def checked(tmp_path):
    def run(family, quantization, sections=(), extra=(), **config):
        model = write_tiny_model(
            tmp_path / "source", family, edit=lambda tensors: tensors.update(extra), **config
        )
        return check(load_spec(small_job(tmp_path, model, sections, **quantization)))

    return run


def said(job):
    return job.layout.plan.notes


def said_of_statistics(job):
    return notes_on_statistics(job.layout, job.plan, job.workspace.reused)


@pytest.mark.parametrize("quantization", [FP8, INT8, {"scheme": "w4a16", "groupSize": 32}])
def test_a_plain_llama_gets_one_line_and_no_warning(checked, quantization):
    job = checked("llama", quantization)
    assert (said(job), job.layout.plan.warnings) == ([HEAD], [])


def test_a_weight_that_a_rule_names_is_not_said(checked):
    assert said(checked("llama", FP8 | {"ignore": ["lm_head", "mlp"]})) == []


@pytest.mark.parametrize(
    ("family", "quantization", "words"),
    [
        ("llama", FP8 | {"smoothing": True}, "fp8-static has no use for smoothing"),
        ("llama", INT8 | {"clipping": True}, "int8-dynamic has no use for clipping"),
        ("llama", FP8 | {"format": "angelslim"}, "as AngelSlim does, without errorFeedback"),
        (
            "llama",
            INT8 | {"ignore": ["gate_up_proj"]},
            "smoothing skips mlp.down_proj (2): there is no quantized up_proj",
        ),
        (
            "hy3",
            INT8 | {"modules": "routed-experts"},
            f"smoothing skips mlp.experts.*.gate_up_proj ({2 * EXPERTS}): mlp.shared_mlp.gate_proj",
        ),
        ("qwen3_moe", FP8, f"errorFeedback skips mlp.experts.*.down_proj ({2 * EXPERTS})"),
        ("mixtral", FP8, "errorFeedback skips block_sparse_moe.experts.*.down_proj"),
    ],
)
def test_a_skipped_algorithm_is_one_warning(checked, family, quantization, words):
    job = checked(family, quantization)
    warnings = [*job.layout.plan.warnings, *job.plan.notes]
    assert len([warning for warning in warnings if words in warning]) == 1


def test_an_algorithm_that_is_turned_off_is_not_said(checked):
    job = checked("qwen3_moe", FP8 | {"errorFeedback": False, "smoothing": False})
    assert (said(job), said_of_statistics(job)) == ([f"{HEAD}, mlp.gate (2)"], [])


def test_a_family_that_cannot_be_smoothed_is_said(checked, monkeypatch):
    monkeypatch.setattr(type(FAMILIES["llama"]), "smoothing", None)
    note = "nothing is smoothed: no safe place for smoothing is known in llama"
    assert said(checked("llama", INT8)) == [note, HEAD]


def test_an_unknown_module_is_named_as_the_reason(checked):
    extra = {"model.layers.0.self_attn.g_proj.weight": torch.ones(128, 128)}
    note = said(checked("qwen3", INT8, extra=extra))[0]
    assert note.startswith("smoothing skips model.layers.0.mlp.gate_up_proj, ")
    assert note.endswith("self_attn.g_proj is not known, and might read any of the norms")


def test_every_other_weight_in_16_bits_is_named_by_kind(checked):
    shapes = {
        "model.project_out.weight": (8, 128),
        "model.layers.0.mixer.filter.weight": (128, 1, 4),
        "model.layers.1.mixer.filter.weight": (128, 1, 4),
        "embed_out.weight": (8, 128),
        "model.word_embeddings.weight": (8, 128),
        "model.visual.blocks.0.qkv.weight": (8, 8),
        "model.visual.merger.weight": (8, 8),
    }
    extra = {name: torch.ones(shape) for name, shape in shapes.items()}
    assert said(checked("llama", FP8, extra=extra)) == [
        "these linear weights stay in 16 bits, being outside `layers`: model.project_out",
        "these weights are not known to be linear, and keep 16 bits: embed_out, mixer.filter (2)",
        f"{HEAD}, model.visual.* (2)",
    ]


def test_routers_and_what_vllm_keeps_in_floats_are_named(checked):
    line = said(checked("deepseek_v3", INT8))[-1]
    assert all(kind in line for kind in ("self_attn.kv_b_proj (3)", "mlp.gate (2)", "eh_proj"))


@pytest.mark.parametrize(
    ("quantization", "words"),
    [
        (FP8, "the MTP layer keeps its 16-bit weights: it is not calibrated"),
        (INT8, "are rounded to nearest, without smoothing or errorFeedback"),
    ],
)
@pytest.mark.parametrize("mtp", ["auto", "disabled"])
def test_an_uncalibrated_mtp_layer_is_said(checked, quantization, words, mtp):
    notes = said(checked("hy3", quantization, {"calibration": {"mtp": mtp}}))
    assert any(words in note for note in notes) == (mtp == "disabled")


def test_too_few_tokens_and_narrow_blocks_are_said_of_planned_and_stored_statistics(
    checked, tmp_path
):
    planned = said_of_statistics(checked("llama", FP8, intermediate_size=2 * 131))
    assert planned == [
        f"errorFeedback is weakened: its statistics cover {TOKENS} tokens, and it fades out "
        "below 16,384",
        "errorFeedback does little or nothing in mlp.down_proj (2): the inputs on each GPU divide "
        "only into blocks of 2 or fewer channels",
    ]
    prepare_and_merge(small_job(tmp_path, tmp_path / "source", **FP8))
    reusing = {"calibration": {"from": str(tmp_path / "out/calibration")}}
    job = check(load_spec(small_job(tmp_path / "again", tmp_path / "source", reusing, **FP8)))
    assert said_of_statistics(job) == planned


def test_enough_tokens_are_not_remarked_on(checked, tmp_path):
    rows = write_token_rows(tmp_path / "many.jsonl", [1024] * 16)
    sections = {"dataset": {"uri": str(rows), "samples": 16}}
    assert said_of_statistics(checked("llama", FP8, sections)) == []


def test_reused_statistics_without_channels_are_said(tmp_path, model):
    prepare_and_merge(small_job(tmp_path, model, **FP8, errorFeedback=False))
    reusing = {"calibration": {"from": str(tmp_path / "out/calibration")}}
    job = check(load_spec(small_job(tmp_path / "again", model, reusing, **FP8)))
    (note,) = said_of_statistics(job)
    assert "no channel statistics, so weights are rounded to nearest, without errorFeedback" in note


def test_plan_prints_the_notes_and_has_them_in_its_json(quantcal, job):
    path = job(quantization=FP8 | {"smoothing": True})
    notes = ["fp8-static has no use for smoothing", HEAD]
    assert json.loads(quantcal("plan", path, "--json").stdout)["notes"][:2] == notes
    assert "".join(f"Note:         {note}\n" for note in notes) in quantcal("plan", path).stdout
