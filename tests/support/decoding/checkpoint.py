"""The tensors that a format's reader takes from, and what it makes of them."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import torch
from safetensors.torch import load_file

from tests.support.decoding.inputs import as_nvfp4
from tests.support.decoding.names import (
    PLAIN,
    QUANTIZATION_TENSOR,
    fused_name,
    on_expert_zero,
)

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass
class Decoded:
    state: dict = field(default_factory=dict)
    """Every weight and bias in float32, by its name on disk."""
    quantize_input: dict = field(default_factory=dict)
    """By module: a function that quantizes an input and restores it. PD-mix has its static one."""
    steps: dict = field(default_factory=dict)
    """By quantized module: the scale of each weight, [N, K]."""
    codes: dict = field(default_factory=dict)
    """By quantized module: the stored numbers, unpacked, [N, K]."""
    input_scales: dict = field(default_factory=dict)
    global_scales: dict = field(default_factory=dict)
    """NVFP4 only, by module: the factor in each of its weights' scales."""
    kv_scales: dict = field(default_factory=dict)
    static: dict = field(default_factory=dict)
    """Ascend only, by module: its output from its input, by the static integer formula."""
    dynamic: dict = field(default_factory=dict)
    """The same by the dynamic formula."""

    def round_inputs_of(self, model):
        """Makes the modules of a transformers model take their inputs as the kernels would."""
        for name, quantize in self.quantize_input.items():
            module = model.get_submodule(name)
            module.register_forward_pre_hook(lambda _, inputs, q=quantize: (q(inputs[0]),))


class Checkpoint:
    """Each tensor is taken once, so whatever is left must be a plain weight."""

    def __init__(self, folder):
        self.folder, self.decoded = folder, Decoded()
        self.config = json.loads((folder / "config.json").read_text())
        dtype = self.config.get("dtype") or self.config["torch_dtype"]
        self.dtype = getattr(torch, dtype)
        self.left = _read_tensors(folder)
        self.linears = sorted(
            module
            for (module, _, leaf), ndim in (
                (name.rpartition("."), tensor.ndim) for name, tensor in self.left.items()
            )
            if leaf in ("weight", "weight_packed") and ndim == 2 and not PLAIN.fullmatch(module)
        )

    def take(self, name, dtype, *shapes):
        assert name in self.left, f"{name} is missing"
        tensor = self.left.pop(name)
        assert tensor.dtype == dtype, f"{name} is {tensor.dtype}, not {dtype}"
        assert not shapes or tuple(tensor.shape) in shapes, f"{name} is {tensor.shape}: {shapes}"
        assert tensor.float().isfinite().all(), f"{name} is not finite"
        return tensor

    def scale(self, name, *shapes, dtype=torch.float32, signed=False):
        scale = self.take(name, dtype, *shapes).float()
        assert ((scale.abs() if signed else scale) > 0).all(), f"{name} is not positive"
        return scale

    def input_scale(self, module, *shapes):
        scale = self.scale(f"{module}.input_scale", *shapes).reshape(1)
        self.decoded.input_scales[module] = scale
        return scale

    def restore(self, module, codes, scale, tile, quantize_input):
        """`tile` is the rows and columns that one scale covers."""
        steps = scale.reshape(-(-len(codes) // tile[0]), -1)
        steps = steps.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)
        steps = steps[: codes.shape[0], : codes.shape[1]]
        self.decoded.codes[module], self.decoded.steps[module] = codes.float(), steps
        self.decoded.state[f"{module}.weight"] = codes.float() * steps
        if quantize_input:
            self.decoded.quantize_input[module] = quantize_input

    def restore_nvfp4(self, module, codes, scale, global_scale, input_scale):
        """Both global scales are multipliers."""
        assert scale.min() >= 2**-6, f"Marlin would take a scale of {module} for zero"
        self.decoded.global_scales[module], quantize_input = global_scale, None
        if input_scale is not None:
            self.decoded.input_scales[module] = input_scale.reshape(1)
            quantize_input = partial(as_nvfp4, scale=input_scale)
        self.restore(module, codes, scale * global_scale, (1, 16), quantize_input)

    def kv_scales(self, suffixes, *shapes):
        for name in [name for name in self.left if name.endswith(suffixes)]:
            self.decoded.kv_scales[name] = self.scale(name, *shapes)

    def finish(self):
        for name, tensor in self.left.items():
            assert not QUANTIZATION_TENSOR.fullmatch(name), f"no loader reads {name}"
            assert tensor.dtype in FLOATS, f"{name} is {tensor.dtype}, but is not quantized"
            self.decoded.state[name] = tensor.float()
        groups = defaultdict(list)
        for module in self.linears:
            groups[fused_name(module)].append(module)
        for fused, members in groups.items():
            assert len({m in self.decoded.codes for m in members}) == 1, f"{fused} is mixed"
            scales = self.decoded.input_scales
            assert len({float(scales[m]) for m in members if m in scales}) <= 1, (
                f"{fused} has several input scales"
            )
            scales = self.decoded.global_scales
            assert len({float(scales[m]) for m in members if m in scales}) <= 1, (
                f"{fused} has several global scales"
            )
        shared = defaultdict(set)
        for module in self.decoded.global_scales.keys() & self.decoded.input_scales.keys():
            shared[on_expert_zero(module)].add(float(self.decoded.input_scales[module]))
        assert all(len(each) == 1 for each in shared.values()), "the experts' input scales differ"
        return self.decoded


def block_counts(shape):
    return -(-shape[0] // 128), -(-shape[1] // 128)


def _read_tensors(folder):
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return load_file(folder / "model.safetensors")
    listed, tensors = json.loads(index.read_text())["weight_map"], {}
    for file in set(listed.values()):
        for name, tensor in load_file(folder / file).items():
            assert listed.get(name) == file, f"the index does not place {name} in {file}"
            tensors[name] = tensor
    assert tensors.keys() == listed.keys()
    return tensors
