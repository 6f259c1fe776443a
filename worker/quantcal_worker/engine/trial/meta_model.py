"""Runs vLLM's own model classes and weight loaders on tensors that have a shape and no data."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedConfig
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from quantcal_worker.common.redact import one_line
from quantcal_worker.engine.arguments import TRACKING_FORMAT, Arguments
from quantcal_worker.engine.cpu.worker import TorchCpuWorker
from quantcal_worker.engine.lifecycle import inspect_models_in_process
from quantcal_worker.engine.loader import TrackingLoader
from quantcal_worker.engine.modules import modules_by_key
from quantcal_worker.engine.trial import Trial
from quantcal_worker.model.names import cache_key
from quantcal_worker.storage.tensor_stream import TensorMeta

_OF_THE_TRIAL: Final = re.compile(
    r"(?<![a-z])(cpu|gpu|cuda|rocm|meta)(?![a-z])|kernel|backend|platform|device|capabilit"
    r"|flash.?(infer|attn|mla)|triton|deep.?gemm|failed to be inspected",
    re.IGNORECASE,
)
"""An error with such words may be about this machine, or about tensors that have no data."""
_NAMES_OF_THE_MODEL: Final = re.compile(
    r"parameter named \S+|from checkpoint: .*|model type `.*?`|architectures \[.*?\]"
    r"|Config' object has no attribute \S+"
)
"""These may hold such words too, as `meta_tokens` and `conv_kernel` do."""
_CLUTTER: Final = re.compile(
    r"^1 validation error.*?Value error, "
    r"| (Supported architectures:|The available parameters|\[type=).*",
    re.DOTALL,
)


class _WithoutData(TorchDispatchMode):
    """Lets through the two steps of loading that would read a meta tensor's values."""

    loading = ""
    """The name of the tensor that vLLM is loading."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            # A few parameters name their device. The shapes are still compared.
            func(args[0].to("meta"), *args[1:])
            return args[0]
        is_read = func is torch.ops.aten._local_scalar_dense.default
        if is_read and self.loading.endswith(".input_scale") and args[0].dtype is torch.bool:
            return False  # vLLM asks whether an expert's gate and up have different input scales.
        return func(*args, **kwargs or {})


class _MetaLoader(TrackingLoader):
    def __init__(self, tensors: dict[str, TensorMeta]) -> None:
        super().__init__(LoadConfig(load_format=TRACKING_FORMAT))
        self._tensors, self._mode = tensors, _WithoutData()  # type: ignore[no-untyped-call]

    def load_weights(self, model: Any, model_config: Any) -> None:
        with self._mode:
            super().load_weights(model, model_config)

    def track_weights_loading(self, model: Any, loaded: set[str] | None, **rest: Any) -> None:
        """Marks each cache whose scale is dropped, which vLLM does not count as an error."""
        if loaded is not None:
            named = dict(model.named_parameters(remove_duplicate=False))
            filled = {id(named[name]) for name in loaded & named.keys()}
            for module in model.modules():
                if isinstance(module, Attention) and hasattr(module, "k_scale"):
                    module.lacks_scales = id(module.k_scale) not in filled
        super().track_weights_loading(model, loaded, **rest)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        for name, (dtype, shape) in self._tensors.items():
            self._mode.loading = name
            yield name, torch.empty(shape, dtype=dtype, device="meta")


def try_loading(arguments: Arguments, tensors: dict[str, TensorMeta] | None) -> Trial:
    inspect_models_in_process()
    failed = partial(_failed, Path(arguments["model"]))
    try:
        config = EngineArgs(**arguments).create_engine_config()
    except Exception as error:  # A model's own code may raise anything.
        return failed({}, error)
    with TemporaryDirectory() as folder, set_current_vllm_config(config):
        try:
            models = _build(config, Path(folder, "store").as_uri())
        except Exception as error:
            # Code that was written for a GPU fails in any way without one, often with no message.
            lacks_a_setting = isinstance(getattr(error, "obj", None), PreTrainedConfig)
            return failed({}, error, may_conclude=lacks_a_setting or isinstance(error, ValueError))
        try:
            for model, model_config in models if tensors else ():
                _MetaLoader(tensors or {}).load_weights(model, model_config)
        except Exception as error:
            return failed(_sites(models), error)
    return Trial(_sites(models))


def _build(config: Any, store: str) -> list[tuple[Any, Any]]:
    """Returns the model and its draft, if any, each with its config."""
    TorchCpuWorker(config, 0, 0, store)  # This registers the kernels that the layers look for.
    init_worker_distributed_environment(config, 0, store, 0, "gloo")
    wanted = [(config, config.model_config)]
    if draft := config.speculative_config:
        wanted.append((draft.apply_draft_overrides(config), draft.draft_model_config))
    config.device_config.device = torch.device("meta")  # The Transformers backend allocates there.
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        return [(initialize_model(whole, model_config=own), own) for whole, own in wanted]


def _sites(models: list[tuple[Any, Any]]) -> dict[str, bool]:
    sites = {}
    for key, module in modules_by_key(model for model, _ in models):
        if isinstance(module, LinearBase | torch.nn.Linear):
            sites[key] = _is_quantized(module)
        elif isinstance(module, MoERunner):
            for matmul in ("gate_up_proj", "down_proj"):
                sites[f"{key}.{matmul}"] = _is_quantized(module.routed_experts)
        elif isinstance(module, Attention):
            for side in "kv":
                is_fp8 = module.kv_cache_dtype.startswith("fp8")
                sites[cache_key(key, side)] = is_fp8 and not getattr(module, "lacks_scales", False)
    return sites


def _is_quantized(module: Any) -> bool:
    return any("weight_scale" in name for name, _ in module.named_parameters(recurse=False))


def _failed(
    folder: Path, sites: dict[str, bool], error: Exception, *, may_conclude: bool = True
) -> Trial:
    # The folder is temporary, and its path may spell any word. Its name also names remote code.
    said = str(error).replace(str(folder), "<model>").replace(folder.name, "<model>")
    text = f"{type(error).__name__}: {one_line(_CLUTTER.sub('', said), 500)}"
    is_of_the_trial = _OF_THE_TRIAL.search(_NAMES_OF_THE_MODEL.sub("", text))
    return Trial(sites, text, may_conclude and not is_of_the_trial)
