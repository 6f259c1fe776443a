"""Plans jobs for a real model on the Hub."""

import pytest
from transformers import AutoTokenizer

from benchmarks.divergence import MODEL
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.source import SourceModel
from quantcal_worker.planning.rows import choose_rows
from quantcal_worker.stages.check import check
from tests.support.jobs import load_spec, write_job


def test_with_no_dataset_a_checkpoint_is_measured_on_the_built_in_texts(tmp_path, rows):
    sections = {
        "quantization": {"scheme": "fp8-dynamic"},
        "verification": {"dataset": {"uri": None}},
    }
    spec = load_spec(write_job(tmp_path, f"hf://{MODEL}", rows, **sections)).replace(dataset=None)
    held_out = choose_rows(spec, SourceModel(spec.model, spec.storage)).held_out
    assert held_out.origin == "built-in"
    assert 3000 < sum(map(len, held_out.samples)) < 4200
    assert (
        AutoTokenizer.from_pretrained(MODEL)
        .decode(held_out.samples[0].ids)
        .startswith("The harbour")
    )


def test_a_hub_model_that_does_not_exist_is_bad_input(tmp_path, rows):
    with pytest.raises(StageError, match=f"cannot find hf://{MODEL}-x") as caught:
        check(load_spec(write_job(tmp_path, f"hf://{MODEL}-x", rows)))
    assert caught.value.cause.exit_code == 2
