"""A whole job on rows with images agrees with transformers on the same pictures."""

import math
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoProcessor

from quantcal_worker.calibration.rank import Rank
from quantcal_worker.common.errors import StageError
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.statistics import codec
from tests.support import reference
from tests.support.injected import LOOSE
from tests.support.jobs import load_spec, report_in, run_here, write_job
from tests.support.pictures import chat, noise, processed, saved, write_vision_model
from tests.support.saving import parquet

BARE = {"type": "image"}
SQUARE = (30, 30)
# With batches of 64 tokens, some rows share a batch, and some are run in chunks. Pictures recur.
CALIBRATED = [
    (chat(BARE, "A", answer="b"), [noise(0)]),
    (chat("Only text.", answer="Yes."), []),
    (chat("Is ", BARE, " like ", BARE, "?", answer="No."), [noise(1, SQUARE), noise(0)]),
    *((chat(BARE, f"What is {n}?", answer="Noise."), [noise(n % 3)]) for n in range(5)),
]
HELD_OUT = [
    (chat(BARE, "What is 0?", answer="Noise."), [noise(10)]),
    (chat("Is ", BARE, " like ", BARE, "?", answer="Not at all."), [noise(11), noise(12, SQUARE)]),
    (chat("No picture here.", answer="None."), []),
]


def write_rows(path, rows):
    images = [[{"bytes": saved(each)} for each in pictures] for _, pictures in rows]
    table = [{"messages": row[0], "images": own} for row, own in zip(rows, images, strict=True)]
    path.write_bytes(parquet(table))
    return path


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    source = write_vision_model(folder / "source")
    rows = write_rows(folder / "rows.parquet", CALIBRATED)
    own = {"uri": str(write_rows(folder / "own.parquet", HELD_OUT)), "samples": len(HELD_OUT)}

    def job(name, **sections):
        return write_job(folder / name, source, rows, dataset={"samples": 8}, **sections)

    whole = job("whole", quantization={"scheme": "w4a16"}, verification=LOOSE | {"dataset": own})
    processor = AutoProcessor.from_pretrained(source)
    return SimpleNamespace(source=source, processor=processor, job=job, output=run_here(whole))


def test_the_decoders_ranges_and_counts_are_those_of_transformers(vision):
    model, seen = reference.load(vision.source), defaultdict(list)
    for name, module in model.named_modules():
        if "text_model" in name and name.endswith(("q_proj", "o_proj", "gate_proj", "down_proj")):
            pieces = seen[name.replace("q_proj", "qkv_proj").replace("gate_", "gate_up_")]
            module.register_forward_pre_hook(lambda _, inputs, to=pieces: to.append(inputs[0][0]))
    with torch.no_grad():
        for row in CALIBRATED:
            model(**processed(vision.processor, *row))

    stored, counts = reference.stored_ranges(vision.output), reference.stored_counts(vision.output)
    linear = {key: bounds for key, bounds in stored.items() if not key.endswith("_cache")}
    reference.assert_ranges_agree(linear, reference.ranges(seen), tolerance=1e-4)
    assert {key: counts[key] for key in linear} == reference.token_counts(seen)


def text_logprobs(folder, processor):
    """At each position that predicts text: all log-probabilities, and the right token's."""
    model, rows, actual = reference.load(folder), [], []
    for row in HELD_OUT:
        inputs = processed(processor, *row)
        targets, is_text, inside = inputs["input_ids"][0, 1:], [], False
        for token in map(processor.decode, targets):  # The template puts each image in brackets.
            is_text.append(not inside or token == "]")
            inside = token == "[" or not is_text[-1]
        with torch.no_grad():
            rows.append(model(**inputs).logits[0, :-1].log_softmax(-1)[is_text])
        actual.append(rows[-1].gather(1, targets[is_text, None]))
    return torch.cat(rows), torch.cat(actual)


def test_the_gate_scores_the_text_after_the_pictures_as_transformers_does(vision):
    exact, of_actual = text_logprobs(vision.source, vision.processor)
    quantized, _ = text_logprobs(vision.output / "model", vision.processor)
    report = report_in(vision.output)
    assert report["served"]
    assert report["basePerplexity"] == pytest.approx(math.exp(-of_actual.mean()), rel=1e-4)
    kl = (exact.exp() * (exact - quantized)).sum(-1).mean()
    assert report["kl"] == pytest.approx(float(kl), rel=0.05)
    assert [each["share"] > 0 for each in report["losses"]] == [True] * 4


def test_no_image_is_left_in_the_output(vision):
    files = [path for path in vision.output.rglob("*") if path.is_file()]
    assert not [path for path in files if "images" in path.relative_to(vision.output).parts]
    assert not [path for path in files if b"PNG\r\n" in path.read_bytes()]


def test_a_replica_repeats_its_results_and_runs_only_what_was_planned(vision):
    job = prepare(load_spec(vision.job("replica")))
    rank, units, results = Rank(job), job.plan.units, defaultdict(set)
    assert len(units) > 1
    rank.start()
    try:
        for unit in [*units, *reversed(units)]:
            rank.run(unit)
            rank.flush()
            results[unit.index].add(codec.encode(job.work.read_partial(unit)))
        assert [len(each) for each in results.values()] == [1] * len(units)

        first, *rest = job.work.read_samples(units[0])
        with pytest.raises(StageError, match=f"vLLM makes {len(first)} tokens of a row") as caught:
            list(rank.replica.run(units[0], [replace(first, ids=first.ids[:-1]), *rest]))
        assert caught.value.cause == "InvalidModel"
    finally:
        rank.replica.close()
