import pytest

from quantcal_worker.common.errors import StageError
from quantcal_worker.stages.check import check
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.stages.quantize import quantize
from quantcal_worker.verification.source_units import units_for_calibration
from tests.support.jobs import load_spec, report_in, write_job
from tests.support.models import write_tiny_model
from tests.support.rows import write_token_rows
from tests.support.stored import prepare_and_merge


def planned(path):
    return check(load_spec(path)).plan.verification


@pytest.fixture
def width_640(tmp_path, rows):
    """Halved, it is no multiple of 128."""
    model = write_tiny_model(tmp_path / "wide", "llama", intermediate_size=640)
    four_bit = {"scheme": "w4a16", "groupSize": 128, "ignore": ["self_attn"]}
    sections = {"quantization": four_bit, "parallelism": {"tensorParallel": 2}}
    return lambda **asked: write_job(tmp_path, model, rows, verification=asked, **sections)


def test_the_checkpoint_is_served_at_a_size_that_can_serve_it(width_640):
    plan = planned(width_640())
    assert (plan.baseline.tensor_parallel, plan.tensor_parallel) == (2, 1)


def test_width_640_in_groups_of_128_is_reported_as_not_servable_at_tp_2(width_640, tmp_path):
    quantize(prepare_and_merge(width_640(enabled=False)))
    sizes = report_in(tmp_path / "out")["checkpoint"]["tensorParallel"]
    assert sizes["1"] is None
    assert sizes["2"].endswith("would have 320 inputs on each GPU, not a multiple of 128")
    assert sizes["2"] in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"tensorParallel": 2}, "320 inputs on each GPU, not a multiple of 128. These can: 1$"),
        ({"tensorParallel": 3}, "it does not divide the model's 4 attention heads"),
        ({"dataset": {"maxLength": 2000}}, "verification.dataset.maxLength 2000 is above"),
        ({"dataset": {"uri": "absent.jsonl"}}, "no dataset file at .*absent.jsonl"),
        ({"serving": {"inputLength": 1000}}, r"inputLength \+ outputLength = 1128 is above"),
        ({"args": {"kv_cache_dtype": "auto"}}, "verification.args: remove kv_cache_dtype"),
        (
            {"args": {"enforce_eager": False}},
            "verification.args: remove enforce_eager, which would hide tokens from the hooks",
        ),
    ],
)
def test_what_could_not_be_verified_is_refused_by_the_plan(width_640, asked, words):
    with pytest.raises(StageError, match=words) as caught:
        planned(width_640(**asked))
    assert caught.value.cause.exit_code == 2


LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 128,
    "factor": 8.0,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
}


@pytest.mark.parametrize(
    ("settings", "longest", "shares"),
    [
        ({}, 500, True),
        # vLLM takes the long factors if max_model_len is above 128. It is the longest row and 16.
        ({"rope_parameters": LONG_ROPE}, 112, True),
        ({"rope_parameters": LONG_ROPE}, 113, False),
    ],
)
def test_calibration_measures_the_source_unless_vllm_would_build_another_model(
    tmp_path, rows, capsys, settings, longest, shares
):
    model = write_tiny_model(tmp_path / "source", "llama", **settings)
    held_out = write_token_rows(tmp_path / "held-out.jsonl", [longest], seed=3)
    verification = {"dataset": {"uri": str(held_out), "samples": 1}}
    path = write_job(
        tmp_path, model, rows, quantization={"scheme": "fp8-static"}, verification=verification
    )
    job = prepare(load_spec(path))
    assert ("loads the source again" in capsys.readouterr().err) != shares
    tokens = [unit.tokens for unit in units_for_calibration(job)]
    assert tokens == ([longest, 128] if shares else [])
