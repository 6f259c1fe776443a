"""One layer at a time, every family must compute what transformers' whole model does."""

import weakref

import numpy as np
import pytest
import torch

from quantcal_worker.refinement.decoder import Decoder
from quantcal_worker.stages.check import check
from tests.support import reference
from tests.support.family_checks import text_rows
from tests.support.jobs import load_spec
from tests.support.models import write_tiny_model
from tests.support.modern import MODERN, dequantized, write_modern_model
from tests.support.written import small_job

MARLIN = {"verification": {"args": {"moe_backend": "marlin"}}}
OLDER = ("llama", "qwen2", "qwen3_moe", "mixtral", "granite_moe", "hy3", "deepseek_v3")


@pytest.mark.parametrize("family", [*OLDER, *MODERN])
def test_the_layers_give_the_hidden_states_of_the_whole_model(tmp_path, family):
    write = write_modern_model if family in MODERN else write_tiny_model
    source = write(tmp_path / "source", family)
    layout = check(load_spec(small_job(tmp_path, source, MARLIN, scheme="w4a16"))).layout

    def load(name):
        values = layout.weights.load(name)
        return values.float() if values.is_floating_point() else values

    decoder, rows = Decoder(layout), text_rows([70, 41])
    with torch.no_grad():
        [batch] = decoder.embed([np.array(row, np.int32) for row in rows], load)
        for number in range(decoder.layers):
            batch.hidden = batch.output(layer := decoder.layer(number, load), number)
            modules = list(map(weakref.ref, layer.modules()))
            del layer
            assert not any(module() for module in modules), "the layer outlives its use"

    model = reference.load(dequantized(source, tmp_path / "plain") if "fp" in family else source)
    last = [each for name, each in model.named_modules() if name.endswith(f"layers.{number}")]
    last, expected = [each for each in last if "Decoder" in type(each).__name__] or last, []
    last[-1].register_forward_hook(lambda _, __, output: expected.append(output))
    with torch.no_grad():
        for row in rows:
            model(input_ids=torch.tensor([row]))
    whole = torch.cat([each[0].flatten(0, -2) for each in expected])
    torch.testing.assert_close(
        batch.hidden.flatten(0, 1)[batch.is_real], whole, rtol=1e-3, atol=1e-3
    )
