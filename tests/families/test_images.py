"""Each family with a tower is calibrated and verified on rows with images."""

import math

import pytest
import torch
from transformers import AutoProcessor

from quantcal_worker.stages.check import check
from tests.support import reference
from tests.support.family_checks import WITH_DRAFT
from tests.support.jobs import load_spec, report_in, run_here, write_job
from tests.support.modern import MODERN, dequantized, write_modern_model
from tests.support.pictures import chat, noise, processed, saved
from tests.support.saving import parquet

BARE = {"type": "image"}
CHATS = [
    (chat(BARE, "What is it?", answer="Only noise."), [(100, 60)]),
    (chat("Look:\n", BARE, BARE, "Do they differ?", answer="Hardly."), [(50, 120), (64, 64)]),
]


def write_rows(path, seed):
    rows = [(messages, [noise(seed, size) for size in sizes]) for messages, sizes in CHATS]
    path.write_bytes(parquet([{"messages": m, "images": list(map(saved, p))} for m, p in rows]))
    return rows


@pytest.mark.parametrize("family", [name for name, each in MODERN.items() if each.processor])
def test_the_source_predicts_what_it_does_in_transformers(tmp_path, family):
    source = write_modern_model(tmp_path / "source", family)
    calibrated = write_rows(tmp_path / "rows.parquet", seed=0)
    held_out = write_rows(tmp_path / "own.parquet", seed=1)
    job = write_job(
        tmp_path,
        source,
        "rows.parquet",
        engine={"maxBatchedTokens": 512},
        quantization={"scheme": "fp8-static"},
        verification={"dataset": {"uri": "own.parquet"}},
    )
    samples = check(load_spec(job)).held_out
    output = run_here(job)

    is_plain = "fp8" not in family
    model = reference.load(source if is_plain else dequantized(source, tmp_path / "plain"))
    processor = AutoProcessor.from_pretrained(source)
    tokens = sum(processed(processor, *row)["input_ids"].numel() for row in calibrated)
    counts = reference.stored_counts(output)
    assert {count for key, count in counts.items() if key.endswith("o_proj")} == {tokens}
    losses = []
    for row, sample in zip(held_out, samples, strict=True):
        inputs = processed(processor, *row)
        ids = inputs["input_ids"][0]
        assert sample.ids.tolist() == ids.tolist()
        with torch.no_grad():
            logits = model(**inputs.to(torch.float32)).logits[0, :-1]
        loss = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
        losses.append(loss[sample.tagged[1:] >= 0])
    report = report_in(output)
    assert report["served"]
    assert report["basePerplexity"] == pytest.approx(
        math.exp(torch.cat(losses).mean()), rel=1e-4 if is_plain else 0.1
    )
    assert (report["draft"] is not None) == (family in WITH_DRAFT)
