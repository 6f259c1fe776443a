"""What verification makes of a checkpoint that vLLM cannot load, against the tests' decoder."""

import pytest
import torch

from quantcal_worker.model.names import experts_of, site_of
from quantcal_worker.quantization.dequantize import dequantize
from quantcal_worker.quantization.fake_quant import FakeQuant, fake_quant_rules
from quantcal_worker.workspace.context import JobContext
from tests.support.jobs import load_spec
from tests.support.written import PAIRS, PLAIN


@pytest.mark.parametrize(
    ("kind", "scheme", "form", "dtype"),
    [
        *(("moe", *pair, "bfloat16") for pair in PAIRS),
        ("dense", "int8-static", "ascend", "float16"),  # With biases, and scales stored as bits.
    ],
)
def test_weights_and_inputs_are_what_the_loader_computes_with(shared, kind, scheme, form, dtype):
    written = shared(kind, scheme, form, dtype, **PLAIN)
    spec, stored, decoded = (
        load_spec(written.folder.parents[1] / "job.yaml"),
        written.tensors,
        written.decoded,
    )
    layout = JobContext.open(spec).layout
    restored = dict(dequantize(layout.plan, stored, reversed(stored.items())))
    assert restored.keys() == decoded.state.keys()
    for name, tensor in restored.items():
        assert torch.allclose(tensor.float(), decoded.state[name], rtol=1e-6, atol=0), name

    groups = [
        group
        for group in layout.plan.modules.values()
        if ".experts.0." in group.name or not experts_of(group.name)
    ]
    for group in groups:
        site, member = site_of(group.name), group.members[0]
        static = (
            {site: decoded.input_scales[member].flatten().tolist()}
            if group.scheme.static_input
            else {}
        )
        rule = fake_quant_rules(layout, static).root.get(site)
        x = torch.randn(
            3, restored[f"{member}.weight"].shape[1], generator=torch.Generator().manual_seed(0)
        )
        expected = decoded.quantize_input.get(member, torch.clone)(x)
        assert torch.allclose(rule.apply(x) if rule else x, expected, rtol=1e-5), member


def test_a_cache_is_rounded_by_each_head_s_own_scale():
    rule = FakeQuant(dtype="fp8", scales=[1, 0.001])
    keys = torch.tensor([[[17.0, 0.5], [17.0, 0.017]]])
    assert rule.apply(keys).flatten().tolist() == pytest.approx([16, 0.5, 0.448, 0.016])
    assert rule.on_rank(1, 2).scales == [0.001]
