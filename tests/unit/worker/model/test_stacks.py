"""Stacked experts are read as transformers reads them, and one expert at a time."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantcal_api.spec import Model, Storage
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.origin import FolderOrigin
from quantcal_worker.model.source import SourceModel
from quantcal_worker.model.weights import WeightReader
from tests.support import reference
from tests.support.families import EXPERT_WIDTH, EXPERTS, HIDDEN
from tests.support.models import configure, written_tensors
from tests.support.written import PLAIN, write_checkpoint

STACKED = ["qwen3_5_moe", "gemma4_moe", "llama4", "qwen3_vl_moe"]


def reader_of(folder):
    return WeightReader.of(SourceModel(Model(uri=str(folder)), Storage()))


def experts_in_transformers(folder):
    """Returns each expert's weights as [outputs, inputs], by the name that vLLM loads."""
    found = {}
    for name, module in reference.load(folder).named_modules():
        if name.endswith(".experts"):
            stacks = module.gate_up_proj.data, module.down_proj.data
            gate_up, down = (each.mT for each in stacks) if "feed_forward" in name else stacks
            gate, up = gate_up.chunk(2, dim=1)
            for part, stack in {"gate": gate, "up": up, "down": down}.items():
                found |= {f"{name}.{n}.{part}_proj.weight": each for n, each in enumerate(stack)}
    assert len(found) >= 3 * EXPERTS
    return found


@pytest.mark.parametrize("family", STACKED)
def test_each_slice_is_the_weight_that_transformers_uses(modern_model, family):
    reader = reader_of(modern_model(family))
    for name, expected in experts_in_transformers(modern_model(family)).items():
        assert torch.equal(reader.load(name).float(), expected)
        assert torch.equal(reader.load(name, range(3, 7)).float(), expected[3:7])
        assert reader.tensors[name].size == 2 * expected.numel()


def to_block_fp8(source, folder, block):
    """Quantizes each stack as it is stored, and returns the values that it then stands for."""
    shutil.copytree(source, folder)
    tensors, values = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if ".experts." in name]:
        experts, rows, columns = tensors[name].shape
        scales = torch.rand(experts, -(-rows // block), -(-columns // block)) + 0.5
        spread = scales.repeat_interleave(block, 1).repeat_interleave(block, 2)
        tensors[name], tensors[f"{name}_scale_inv"] = tensors[name].to(torch.float8_e4m3fn), scales
        values[name] = tensors[name].float() * spread[:, :rows, :columns]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    spared = ["self_attn", "shared_expert", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    settings = {"quant_method": "fp8", "weight_block_size": [block, block]}
    settings["modules_to_not_convert"] = [*spared, "layers.0.feed_forward"]
    configure(folder, quantization_config=settings)
    return values


@pytest.mark.parametrize("family", STACKED)
def test_a_block_fp8_stack_is_read_with_its_own_scales(tmp_path, modern_model, family):
    values = to_block_fp8(modern_model(family), tmp_path / "fp8", block=32)
    plain = shutil.copytree(modern_model(family), tmp_path / "plain")
    save_file(written_tensors(plain) | values, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(plain / "model.safetensors")
    reader = reader_of(tmp_path / "fp8")
    for name, expected in experts_in_transformers(plain).items():
        assert torch.equal(reader.load(name), expected)
        assert torch.equal(reader.load(name, range(30, 70)), expected[30:70])


def test_a_block_that_spans_gate_and_up_is_refused(tmp_path, modern_model):
    to_block_fp8(modern_model("qwen3_5_moe"), tmp_path / "fp8", block=192)
    with pytest.raises(StageError, match="shares a block's scale with its neighbour"):
        reader_of(tmp_path / "fp8")


@pytest.mark.parametrize("family", ["qwen3_5_moe", "llama4"])
def test_the_quantizer_reads_each_expert_once_and_alone(
    tmp_path, modern_model, monkeypatch, family
):
    source, reads = modern_model(family), []

    def batch_reader(origin, batches):
        return lambda file, start, end: reads.append((start, end)) or origin.read(file, start, end)

    monkeypatch.setattr(FolderOrigin, "batch_reader", batch_reader)
    write_checkpoint(tmp_path, source, scheme="w4a16", **PLAIN)
    stored = SourceModel(Model(uri=str(source)), Storage()).tensors
    for stack in (tensor for name, tensor in stored.items() if ".experts." in name):
        sizes = [end - start for start, end in reads if stack.start <= start < stack.end]
        assert sum(sizes) == stack.size
        assert max(sizes) <= 2 * (2 * EXPERT_WIDTH * HIDDEN)


def test_mxfp4_experts_keep_every_byte(tmp_path, modern_model):
    source = modern_model("gpt_oss_mxfp4")
    pinned = {"verification": {"enabled": False, "args": {"moe_backend": "marlin"}}}
    written = write_checkpoint(tmp_path, source, pinned, scheme="w4a16").tensors
    stored, block = written_tensors(source), "model.layers.1.mlp.experts"
    parts = {"blocks": "weight_packed", "scales": "weight_scale", "bias": "bias"}
    for ours, theirs in (("w13", "gate_up_proj"), ("w2", "down_proj")):
        for old, new in parts.items():
            stack = torch.stack([written[f"{block}.{n}.{ours}_{new}"] for n in range(EXPERTS)])
            assert torch.equal(stack.flatten(), stored[f"{block}.{theirs}_{old}"].flatten())
