"""Plans, digests, the gate's rows and the stored work all cover a row's images."""

import json
import shutil

import numpy as np
import pytest
from transformers import AutoProcessor

from quantcal_worker.common.damage import DamagedWorkError
from quantcal_worker.common.errors import StageError
from quantcal_worker.dataset.processor import Processor
from quantcal_worker.dataset.sample import ImageSpan, Sample
from quantcal_worker.engine.arguments import to_calibrate
from quantcal_worker.model.source import SourceModel
from quantcal_worker.planning.images import plan_images
from quantcal_worker.planning.rows import choose_rows
from quantcal_worker.stages.check import check
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.verification.result_cache import ResultCache
from tests.support.jobs import load_spec, write_job
from tests.support.pictures import data_uri, noise, saved, write_vision_model
from tests.support.saving import jsonl

PICTURES = [saved(noise(seed)) for seed in range(12)]
QUESTION, ANSWER = "What does this picture show?", "Nothing but noise. " * 20
TEXT_TOKENS = len(f"_<user>[]{QUESTION}<assistant>{ANSWER}")
IMAGE_TOKENS = 3 * (2 + 4) + 2 + 1
"""Three tiles of four tokens, each after two marks. Two line breaks, and a last mark."""


def about(picture, question=QUESTION):
    return {"question": question, "answer": ANSWER, "image": picture and data_uri(picture)}


ROWS = list(map(about, PICTURES))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = write_vision_model(tmp_path_factory.mktemp("vision"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Processor, "_loaded", AutoProcessor.from_pretrained(model))
        yield model


@pytest.fixture
def spec(tmp_path, model):
    def spec(rows, samples, own=None, asked=(), model=model, dataset=(), **sections):
        (tmp_path / "rows.jsonl").write_bytes(jsonl(rows))
        (tmp_path / "own.jsonl").write_bytes(jsonl(own or []))
        held_out = {"uri": own and "own.jsonl", "samples": 3, **dict(asked)}
        sections["verification"] = sections.get("verification", {}) | {"dataset": held_out}
        sections |= {"dataset": {"samples": samples, **dict(dataset)}}
        quantization = {"scheme": "fp8-dynamic"}
        return load_spec(
            write_job(tmp_path, model, "rows.jsonl", quantization=quantization, **sections)
        )

    return spec


def pictures_of(samples):
    return [span.image.read() for sample in samples for span in sample.spans]


def test_one_question_about_other_pictures_is_new_and_all_of_its_text_is_judged(spec):
    job = check(spec([*ROWS[:2], ROWS[0], *ROWS[2:]], 2))
    planned = job.plan.verification
    assert job.plan.summary.tokens == 2 * (TEXT_TOKENS + IMAGE_TOKENS)
    assert pictures_of(job.held_out) == PICTURES[2:5]
    assert (planned.baseline.rows, planned.shared_starts) == ("unused", [0] * 3)
    assert f"{3 * IMAGE_TOKENS} of the gate's" in planned.notes[0]


def test_what_two_rows_about_one_picture_start_with_is_not_judged(spec):
    job = check(spec(ROWS, 1, own=[ROWS[0], about(PICTURES[0], "What else?")]))
    shared = len("_<user>[]What ")
    assert job.plan.verification.shared_starts == [shared + IMAGE_TOKENS]
    assert "leaves out 1 row" in job.plan.verification.notes[0]
    assert job.plan.verification.notes[-1].startswith(f"{shared} of the gate's")


def test_a_later_job_knows_the_calibrated_pictures_at_any_cut(spec):
    first = spec(ROWS, 2, dataset={"maxLength": 40})
    source = SourceModel(first.model, first.storage)
    later = spec(ROWS, 2, own=ROWS, calibration={"from": "earlier"})
    rows = choose_rows(later, source, 2, choose_rows(first, source).digests)
    assert pictures_of(rows.held_out.samples) == PICTURES[2:5]


def test_the_gates_default_length_counts_text_alone(spec):
    long = [about(PICTURES[1], "Why? " * 500)]
    assert check(spec(ROWS, 1, long)).plan.verification.baseline.lengths == [2048 + IMAGE_TOKENS]
    assert check(spec(ROWS, 1, long, {"maxLength": 99})).plan.verification.baseline.lengths == [99]
    with pytest.raises(StageError, match=r"own\.jsonl, line 1: image 1: it ends at token 29"):
        check(spec(ROWS, 1, long, {"maxLength": 28}))


def test_a_picture_and_the_processors_settings_are_part_of_the_fingerprint(spec, model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    settings = json.loads((other / "processor_config.json").read_text())
    settings["image_processor"]["image_mean"] = [0.4] * 3
    (other / "processor_config.json").write_text(json.dumps(settings))

    def fingerprint(rows, **options):
        return check(spec(rows, 1, own=ROWS[5:], **options)).plan.fingerprint

    assert fingerprint(ROWS) == fingerprint(ROWS) != fingerprint(ROWS[1:])
    assert fingerprint(ROWS) != fingerprint(ROWS, model=other)


def test_only_an_engine_whose_rows_have_images_loads_the_tower(spec, model):
    text = check(spec([about(None)], 1, own=ROWS))
    assert to_calibrate(text.spec, text.plan, model, spans_bundles=False)["language_model_only"]
    assert "images" not in text.plan.engine.model_dump()
    assert text.plan.verification.baseline.images.most_in_a_row == 1

    job = check(spec(ROWS[:1], 1))
    arguments = to_calibrate(job.spec, job.plan, model, spans_bundles=False)
    assert "language_model_only" not in arguments
    assert arguments["limit_mm_per_prompt"]["image"] == 1
    baseline = job.plan.verification.baseline
    assert (baseline.rows, baseline.images) == ("built-in", None)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"engine": {"args": {"mm-processor-cache-gb": 1.0}}}, "mm_processor_cache_gb is fixed"),
        ({"verification": {"args": {"mm_processor_kwargs": {}}}}, "move it to engine.args"),
    ],
)
def test_arguments_that_would_change_what_was_planned_are_refused(spec, sections, message):
    job = check(spec(ROWS, 1))
    # A whole plan would import vLLM to check the arguments' names.
    with pytest.raises(StageError, match=message):
        plan_images(spec(ROWS, 1, **sections), job.source, job.samples)


def test_stored_images_come_back_and_damage_is_noticed(spec):
    job = prepare(spec(ROWS, 1))
    (unit,), cache = job.plan.units, ResultCache.open(job)
    assert pictures_of(job.work.read_samples(unit)) == PICTURES[:1]
    assert pictures_of(cache.rows()) == PICTURES[1:4]

    (cache.folder.path / "images" / job.held_out[0].spans[0].image.digest).write_bytes(b"damaged")
    with pytest.raises(DamagedWorkError):
        pictures_of(cache.rows())
    assert cache.rows() == []
    (job.work.folder.path / "units/images/0.json").unlink()
    with pytest.raises(DamagedWorkError):
        job.work.read_samples(unit)

    prepare(job.spec)
    assert pictures_of([*job.work.read_samples(unit), *cache.rows()]) == PICTURES[:4]


@pytest.mark.parametrize(("picture", "is_noted"), [(None, True), (PICTURES[0], False)])
def test_a_vision_model_that_gets_no_image_is_noted(spec, picture, is_noted):
    rows = [about(picture), *(about(None, f"Question {n}?") for n in range(12))]
    notes = check(spec(rows, 4)).plan.notes
    assert any("fitted to text alone" in note for note in notes) == is_noted


def test_gemma_needs_a_batch_that_holds_an_image(spec, modern_model):
    sample = Sample(np.arange(90), (ImageSpan(None, 10, 80),))
    gemma = spec(ROWS, 4, model=modern_model("gemma3"), engine={"maxBatchedTokens": 64})
    with pytest.raises(StageError, match="70 tokens, and this model must run them in one batch"):
        plan_images(gemma, SourceModel(gemma.model, gemma.storage), [sample])
