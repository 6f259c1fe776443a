"""Gives vLLM loaders that wait for files, unstack experts, notice missing tensors or dequantize."""

import copy
import json
from collections.abc import Callable, Iterator
from functools import wraps
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from quantcal_worker.engine.arguments import (
    DEQUANTIZING_FORMAT,
    FORMAT_PREFIX,
    QUANTIZATION_PLAN_FILE,
    TRACKING_FORMAT,
    UNSTACKING_FORMAT,
    tensor_names,
)
from quantcal_worker.engine.user_arguments import READERS
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.source import INDEX
from quantcal_worker.model.tied_head import EMBEDDING, HEAD, head_is_the_embedding
from quantcal_worker.model.weight_files import weight_paths
from quantcal_worker.model.weights import read_tensor
from quantcal_worker.quantization.dequantize import dequantize
from quantcal_worker.quantization.plan import QuantizationPlan
from quantcal_worker.storage.download import wait_for
from quantcal_worker.storage.safetensors import read_headers


class _SafetensorsLoader(DefaultModelLoader):
    """Loads the same files that the stages read. vLLM's own loader treats the path as a glob."""

    def __init__(self, load_config: Any) -> None:
        plain = copy.copy(load_config)
        reader = load_config.load_format.removeprefix(FORMAT_PREFIX)
        plain.load_format = READERS.get(reader, "safetensors")
        super().__init__(plain)
        self._files: list[Path] = []
        """The files that vLLM's iterator reads next."""

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """Loads the files that have arrived while the others are still being fetched."""
        folder = Path(source.model_or_path, source.subfolder or "")
        left = weight_paths(folder)
        while left:
            # vLLM's other readers are collective, so every rank must give them the same files.
            for path in left[:1] if self.load_config.load_format == "safetensors" else left:
                wait_for(folder, path)
            self._files = list(takewhile(Path.exists, left))
            del left[: len(self._files)]
            yield from super()._get_weights_iterator(source)

    def _prepare_weights(
        self, model_name_or_path: str, subfolder: str | None, *rest: Any, **named: Any
    ) -> tuple[str, list[str], bool, str]:
        folder = Path(model_name_or_path, subfolder or "")
        return str(folder), list(map(str, self._files)), True, INDEX

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        folder = Path(model_config.model)
        config = ModelConfig.read(folder)
        lacks_embedding = head_is_the_embedding(config, tensor_names(folder))
        for name, tensor in super().get_all_weights(model_config, model):
            if lacks_embedding and name == HEAD:
                yield EMBEDDING, tensor
            yield name, tensor


class _UnstackingLoader(_SafetensorsLoader):
    """Loads a source whose experts are stacked in a way that vLLM's model does not read."""

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        folder = Path(source.model_or_path)
        # vLLM gives a draft's config another model type.
        family = ModelConfig.read(folder).family
        paths = [wait_for(folder, path) for path in weight_paths(folder)]
        files = {str(path): np.memmap(path, mode="c") for path in paths}

        def read(file: str, start: int, end: int) -> memoryview:
            return files[file][start:end].data

        tensors = read_headers(read, {name: len(content) for name, content in files.items()})
        for name, stored in family.unstack(tensors).items():
            yield name, read_tensor(read, stored)


class TrackingLoader(_SafetensorsLoader):
    """Refuses a quantized model that lacks tensors. By default vLLM leaves them uninitialized."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        self.enable_weights_track = True

    def load_weights(self, model: Any, model_config: Any) -> None:
        """Watches the experts being loaded, since some models do not report those."""
        self._filled: set[int] = set()
        parameters = (each for name, each in model.named_parameters() if ".routed_experts." in name)
        loaders = {p: p.weight_loader for p in parameters if hasattr(p, "weight_loader")}
        for parameter, load in loaders.items():
            parameter.weight_loader = self._watched(load)
        super().load_weights(model, model_config)
        for parameter, load in loaders.items():
            parameter.weight_loader = load

    def _watched(self, load: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(load)
        def watched(param: Any, *args: Any, **kwargs: Any) -> Any:
            self._filled.add(id(param))
            return load(param, *args, **kwargs)

        return watched

    def track_weights_loading(self, model: Any, loaded: set[str] | None, **rest: Any) -> None:
        # A draft model may lack these weights, and is given the main model's afterwards.
        shared = ("embed_tokens.weight", "lm_head.weight", "shared_head.head.weight")
        if loaded is not None:
            # vLLM may load a parameter under one of its names, and look for it under another.
            named = dict(model.named_parameters(remove_duplicate=False))
            filled = self._filled | {id(named[name]) for name in loaded & named.keys()}
            loaded |= {n for n, each in named.items() if id(each) in filled or n.endswith(shared)}
            loaded |= set(_idle_input_scales(model))
        super().track_weights_loading(model, loaded, **rest)


def _idle_input_scales(model: Any) -> Iterator[str]:
    """vLLM makes input scales for weight-only NVFP4 too, and never uses them."""
    for prefix, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        # The methods of experts say so in one way, and ModelOpt's linear one in another.
        spec = getattr(method, "spec", None)
        if getattr(method, "use_a16", False) or (spec and spec.activation is None):
            names = (name for name, _ in module.named_parameters(prefix, recurse=False))
            yield from (n for n in names if n.endswith(("input_scale", "input_global_scale")))


class _DequantizingLoader(_SafetensorsLoader):
    """Dequantizes the weights of a checkpoint for which vLLM has no loader or no kernel."""

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        folder = Path(model_config.model)
        quantization = QuantizationPlan.model_validate_json(
            (folder / QUANTIZATION_PLAN_FILE).read_bytes()
        )
        names = json.loads((folder / INDEX).read_bytes())["weight_map"]
        return dequantize(quantization, names, super().get_all_weights(model_config, model))


def register_loaders() -> None:
    for reader in set(READERS.values()):
        register_model_loader(FORMAT_PREFIX + reader)(_SafetensorsLoader)
    register_model_loader(UNSTACKING_FORMAT)(_UnstackingLoader)
    register_model_loader(TRACKING_FORMAT)(TrackingLoader)
    register_model_loader(DEQUANTIZING_FORMAT)(_DequantizingLoader)
