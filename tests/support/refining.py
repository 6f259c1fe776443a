"""Refines a tiny model through the real stages, and has transformers judge the result."""

import torch

from quantcal_worker.stages.quantize import quantize
from tests.support import reference
from tests.support.family_checks import text_rows
from tests.support.jobs import write_job
from tests.support.rows import write_rows
from tests.support.stored import prepare_and_merge


def planned(folder, source, refine="enabled", lengths=(96,) * 24, device="cpu", **quantization):
    folder.mkdir(exist_ok=True)
    rows = write_rows(folder / "rows.jsonl", text_rows(lengths))
    # The statistics here are made up, so only refinement knows the real inputs.
    settings = {"scheme": "w4a16", "refine": refine, "smoothing": False} | quantization
    verification = {"enabled": False, "args": {"moe_backend": "marlin"}}
    sections = {"dataset": {"samples": len(lengths)}, "verification": verification}
    sections["engine"] = {"device": device, "maxBatchedTokens": 512}
    return prepare_and_merge(write_job(folder, source, rows, quantization=settings, **sections))


def written(folder, source, refine="enabled", **settings):
    quantize(planned(folder, source, refine, **settings))
    return folder / "out/model"


@torch.no_grad()
def divergence(source, checkpoint, **settings):
    ids = torch.tensor(text_rows([96] * 8, seed=1))
    exact, found = (
        reference.load(each, **settings)(input_ids=ids).logits.float().log_softmax(-1)
        for each in (source, checkpoint)
    )
    return float((exact.exp() * (exact - found)).sum(-1).mean())
