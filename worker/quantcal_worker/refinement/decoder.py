"""Builds a source's decoder in transformers with no weights, and fills one layer at a time."""

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, Final

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from quantcal_worker.common import fp4
from quantcal_worker.model.names import experts_of, layer_of, module_key, natural_order, tower_of
from quantcal_worker.quantization.layout import Layout
from quantcal_worker.refinement.experts import Experts, Weight
from quantcal_worker.refinement.hidden_states import Batch, Call

Load = Callable[[str], torch.Tensor]
"""Returns one of the source's tensors by its name, on the device and in the type to run it in."""

_BATCH_TOKENS: Final = {"cuda": 8192, "cpu": 1024}
"""A GPU needs many tokens at once, and a CPU so few that they stay in its cache."""
_ROUTER: Final = re.compile(r"\.router\.weight$")
_MXFP4_STACK: Final = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_bias)?")


class UnmatchedError(Exception):
    """transformers has no model whose parameters are the source's tensors."""


class Decoder:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._family = layout, layout.source.config.family
        self._names = {module_key(n): n for n in layout.weights.tensors if not tower_of(n)}
        self._module = _empty_decoder(layout.source.fetch(weights=False))
        self.layers = len(self._module.layers)
        members = {name: each.members for name, each in layout.plan.modules.items()}
        self._experts: dict[str, dict[str, tuple[str, ...]]] = {}
        """For each layer with routed experts, the members of their fused modules."""
        for name, own in sorted((members | layout.plan.ignored).items(), key=_in_order):
            if experts_of(name):
                self._experts.setdefault(layer_of(module_key(name)), {})[name] = own
        self._check()

    def embed(self, rows: Sequence[NDArray[np.int32]], load: Load) -> list[Batch]:
        """Runs the decoder's own code around layers that only record how they are called."""
        decoder, calls = deepcopy(self._module), list[tuple[torch.Tensor, Call]]()
        for layer in decoder.layers:
            layer.forward = partial(_record, calls)
        state = {name: load(source) for name, source in self._sources(decoder, "model.", "layers.")}
        device = next(iter(state.values())).device
        _fill_buffers(decoder, device)
        decoder.load_state_dict(state, strict=False, assign=True)
        batches = []
        for group in _by_length(rows, _BATCH_TOKENS[device.type]):
            ids = [torch.tensor(row, dtype=torch.long, device=device) for row in group]
            decoder(input_ids=pad_sequence(ids, batch_first=True), use_cache=False)
            is_real = pad_sequence([row >= 0 for row in ids], batch_first=True).flatten()
            batches.append(Batch(calls[0][0], is_real, [call for _, call in calls]))
            calls.clear()
        return batches

    def layer(self, number: int, load: Load) -> torch.nn.Module:
        """Returns a layer that holds the very tensors that `load` gives."""
        layer, prefix = self._empty_layer(number, load), f"model.layers.{number}"
        state = {name: load(source) for name, source in self._sources(layer, f"{prefix}.")}
        if self._layout.plan.has_mxfp4_experts:
            state |= self._mxfp4_stacks(layer, prefix, load, next(iter(state.values())).dtype)
        layer.load_state_dict(state, assign=True)
        return layer

    def linears(self, number: int, layer: torch.nn.Module) -> dict[str, torch.nn.Module]:
        """Returns the layer's modules that have a weight, by their names in the source."""
        return {
            source.removesuffix(".weight"): layer.get_submodule(name.removesuffix(".weight"))
            for name, source in self._sources(layer, f"model.layers.{number}.")
            if name.endswith(".weight")
        }

    def expert_modules(self, number: int) -> tuple[list[str], list[str]]:
        """Returns the fused modules of the experts' first matmuls, and those of their second."""
        names = self._experts.get(f"model.layers.{number}", {})
        second = [name for name in names if name.endswith(".down_proj")]
        return [name for name in names if name.endswith(".gate_up_proj")], second

    def _empty_layer(self, number: int, load: Load) -> torch.nn.Module:
        layer: torch.nn.Module = deepcopy(self._module.layers[number])
        if not (members := self._experts.get(f"model.layers.{number}")):
            return layer

        def weight(fused: str) -> Weight:
            return lambda: torch.cat([load(f"{member}.weight") for member in members[fused]])

        for block in [each for each in layer.modules() if hasattr(each, "experts")]:
            matmuls = (list(map(weight, names)) for names in self.expert_modules(number))
            stacked: Any = block.experts
            if not hasattr(stacked, "has_gate"):
                # A cycle would keep the layer's weights until the next full collection.
                block.forward = partial(_weight_the_input, weakref.proxy(block))
            block.experts = Experts(_activation_of(stacked), *matmuls)
        return layer

    def _sources(
        self, module: torch.nn.Module, prefix: str, skipped: str | tuple[()] = ()
    ) -> Iterator[tuple[str, str]]:
        """Yields the name of each of a module's tensors, with its name in the source."""
        for name, empty in module.state_dict().items():
            is_packed = self._layout.plan.has_mxfp4_experts and _MXFP4_STACK.fullmatch(name)
            if name.startswith(skipped) or is_packed:
                continue
            published = prefix + name
            for old, new in (self._family.in_memory_renames or {}).items():
                published = published.replace(old, new)
            router = _ROUTER.sub(f".{self._family.router_module}.weight", published)
            keys = map(module_key, (prefix + name, published, router))
            source = next((self._names[key] for key in keys if key in self._names), None)
            if not source or self._layout.weights.tensors[source].shape != tuple(empty.shape):
                raise UnmatchedError(f"it has no {prefix}{name} of shape {list(empty.shape)}")
            yield name, source

    def _mxfp4_stacks(
        self, layer: torch.nn.Module, prefix: str, load: Load, dtype: torch.dtype
    ) -> dict[str, torch.Tensor]:
        def part(expert: str, is_bias: str | None) -> torch.Tensor:
            if is_bias:
                return load(f"{expert}_bias")
            scales = fp4.from_e8m0(load(f"{expert}_weight_scale"))
            groups = fp4.unpack(load(f"{expert}_weight_packed")).view(*scales.shape, -1)
            return (groups * scales[..., None]).flatten(1).T

        stacks = {}
        for name, empty in layer.state_dict().items():
            if found := _MXFP4_STACK.fullmatch(name):
                matmul = "w2" if found[2] == "down" else "w13"
                experts = (f"{prefix}.{found[1]}.{n}.{matmul}" for n in range(len(empty)))
                stacks[name] = torch.stack([part(each, found[3]).to(dtype) for each in experts])
        return stacks

    def _check(self) -> None:
        list(self._sources(self._module, "model.", "layers."))
        for number in range(self.layers):
            layer = self._empty_layer(number, self._layout.weights.load)
            list(self._sources(layer, f"model.layers.{number}."))


def _empty_decoder(folder: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = getattr(transformers, config.architectures[0])._from_config(
                config, dtype=torch.float32, experts_implementation="eager"
            )
        holders = (
            each
            for name, each in model.named_modules()
            if isinstance(getattr(each, "layers", None), torch.nn.ModuleList) and not tower_of(name)
        )
        return next(holders).eval().requires_grad_(False)
    except Exception as error:  # transformers has no one type for a model that it cannot build.
        raise UnmatchedError(f"building it ends in {error!r}") from error


def _fill_buffers(decoder: Any, device: torch.device) -> None:
    """Computes what no file holds, such as the rotary frequencies. Weights must be empty."""
    for name, module in decoder.named_modules():
        empty = [key for key, each in module.named_buffers(recurse=False) if each.is_meta]
        if empty and not name.startswith("layers."):
            for key in empty:
                setattr(module, key, torch.empty_like(getattr(module, key), device=device))
            decoder._init_weights(module)


def _record(
    calls: list[tuple[torch.Tensor, Call]], hidden_states: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    calls.append((hidden_states, Call(args, kwargs)))
    return hidden_states


def _by_length(
    rows: Sequence[NDArray[np.int32]], tokens: int
) -> Iterator[Sequence[NDArray[np.int32]]]:
    left = sorted(rows, key=len, reverse=True)
    while left:
        count = max(1, tokens // len(left[0]))
        yield left[:count]
        del left[:count]


def _activation_of(stacked: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    if hasattr(stacked, "has_gate"):
        return stacked._apply_gate if stacked.has_gate else stacked.act_fn  # type: ignore[no-any-return]
    return lambda both: stacked.act_fn(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1]


def _weight_the_input(block: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs Llama 4's MoE block, whose own code would send every token through every expert."""
    rows = hidden.flatten(0, -2)
    scores, logits = block.router(rows)
    gates, ids = scores.max(1, keepdim=True)
    routed = block.experts(rows * gates, ids, torch.ones_like(gates))
    return block.shared_expert(rows) + routed, logits


def _in_order(item: tuple[str, object]) -> list[str]:
    return natural_order(item[0])
