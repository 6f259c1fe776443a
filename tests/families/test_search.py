"""The search reaches every quantized module of each family, under vLLM's name for it."""

import json

import pytest

from quantcal_worker.stages.calibrate import calibrate
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.stages.search import search
from tests.support.family_checks import text_rows
from tests.support.jobs import load_spec, write_job
from tests.support.models import write_tiny_model
from tests.support.modern import MODERN, write_modern_model
from tests.support.rows import write_rows


@pytest.mark.parametrize("family", [*MODERN, "hy3", "granite_moe", "mixtral", "deepseek_v3"])
def test_noise_in_each_module_moves_the_predictions(tmp_path, family):
    source = (write_modern_model if family in MODERN else write_tiny_model)(tmp_path / "in", family)
    rows, held_out = (write_rows(tmp_path / f"{n}.jsonl", text_rows([24], seed=n)) for n in (0, 1))
    verification = {"dataset": {"uri": str(held_out)}, "args": {"moe_backend": "marlin"}}
    quantization = {"scheme": "w4a16", "search": {}}
    spec = load_spec(
        write_job(tmp_path, source, rows, quantization=quantization, verification=verification)
    )
    for stage in (prepare, calibrate, search):
        stage(spec)

    options = json.loads((tmp_path / "out/model/.quantcal-model.json").read_text())["search"][
        "options"
    ]
    assert len(options) >= 4
    assert [name for name, own in options.items() if not own["w4a16"]["kl"] > 1e-9] == []
