"""Builds the arguments that vLLM starts with: to calibrate, to predict rows, or to be timed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from quantcal_api.spec import Serving, Spec
from quantcal_worker.engine.cpu_cache import cpu_cache
from quantcal_worker.engine.cuda_toolkit import can_run_flashinfer
from quantcal_worker.engine.image_arguments import image_arguments
from quantcal_worker.engine.user_arguments import READERS, check_user_arguments
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.weight_files import indexed_tensors, weight_paths
from quantcal_worker.plan.types import Baseline, Device, ImageInputs, Plan

Arguments = dict[str, Any]

FORMAT_PREFIX = "quantcal_"
"""This prefix and one of vLLM's load formats name our loader that reads files in that way."""
UNSTACKING_FORMAT = "quantcal_unstacking"
TRACKING_FORMAT = "quantcal_tracking"
DEQUANTIZING_FORMAT = "quantcal_dequantizing"
QUANTIZATION_PLAN_FILE = "quantcal-quantization.json"
"""This file tells the dequantizing loader how the checkpoint beside it was quantized."""

OBSERVABLE_EXPERTS: dict[Device, Arguments] = {"cpu": {}, "cuda": {"moe_backend": "triton"}}
"""The arguments for an MoE backend in which a hook can reach the second matmul's input."""

# Each request generates one token, which needs room past the longest sample.
_SPARE_POSITIONS = 16
_REQUESTS_AT_ONCE: dict[Device, int] = {"cpu": 8, "cuda": 64}
_ROOM_FOR_AN_IMAGE = 8192
"""vLLM refuses a multimodal model if a batch has too few tokens for one image."""


@dataclass(frozen=True)
class EngineConfig:
    """The model that an engine loads, and the devices that it runs on."""

    spec: Spec
    folder: Path
    device: Device
    dtype: str
    tensor_parallel: int
    spans_bundles: bool
    """Whether each TP worker has a bundle of its own in our placement group."""
    draft: bool
    extra: Arguments
    """Overrides every other engine argument."""


@dataclass(frozen=True)
class _Workload:
    longest: int
    batch_tokens: int
    sequences: int
    cached_tokens: int
    """The tokens that the KV cache must hold, over all sequences at once."""
    images: ImageInputs | None = None
    has_tasks: bool = False


def to_calibrate(spec: Spec, plan: Plan, folder: Path, *, spans_bundles: bool) -> Arguments:
    engine = plan.engine
    extra = OBSERVABLE_EXPERTS[engine.device] | engine.args
    if engine.dummy_weights:
        extra["load_format"] = "dummy"
    width, draft = engine.tensor_parallel, engine.mtp
    config = EngineConfig(
        spec, folder, engine.device, engine.dtype, width, spans_bundles, draft, extra
    )
    batches = [batch for unit in plan.units for batch in unit.batches]
    images, has_tasks = engine.images, False
    # The next batch is scheduled while this one runs.
    sequences = 2 * max(map(len, batches))
    if plan.verification and plan.evaluates_source:
        baseline = plan.verification.baseline
        batches += [[length] for length in baseline.lengths]
        if images and baseline.images and baseline.images.most_in_a_row > images.most_in_a_row:
            images = baseline.images
        if has_tasks := bool(baseline.longest_request):
            batches.append([baseline.longest_request] * _REQUESTS_AT_ONCE[engine.device])
            sequences = max(sequences, len(batches[-1]))
    longest, cached = max(map(max, batches)), max(map(sum, batches))
    workload = _Workload(longest, engine.max_batched_tokens, sequences, cached, images, has_tasks)
    return _arguments(config, workload)


def is_same_model(config: ModelConfig, longest: int, other_longest: int) -> bool:
    """Tells whether vLLM builds the same model for two workloads with these longest rows."""
    shorter, longer = sorted(each + _SPARE_POSITIONS for each in (longest, other_longest))
    return not any(shorter <= length < longer for length in config.long_context_thresholds)


def to_predict(config: EngineConfig, baseline: Baseline) -> Arguments:
    """Returns the arguments under which each held-out row is one forward pass."""
    least = _ROOM_FOR_AN_IMAGE if baseline.images or config.device == "cuda" else 0
    room = max(max(baseline.lengths) + _SPARE_POSITIONS, least)
    has_tasks = bool(baseline.longest_request)
    sequences = _REQUESTS_AT_ONCE[config.device] if has_tasks else 1
    cached = max(baseline.longest, sequences * baseline.longest_request)
    workload = _Workload(baseline.longest, room, sequences, cached, baseline.images, has_tasks)
    return _arguments(config, workload)


def to_time(config: EngineConfig, serving: Serving) -> Arguments:
    """Returns the arguments of a server, which on a GPU is compiled and uses CUDA graphs."""
    length = serving.input_length + serving.output_length
    batch = config.spec.engine.max_batched_tokens
    workload = _Workload(length, batch, serving.concurrency, length * serving.concurrency)
    return _arguments(config, workload) | {
        "enforce_eager": config.device == "cpu",
        "disable_log_stats": False,
    }


def to_try(spec: Spec, folder: Path, images: ImageInputs | None, *, draft: bool) -> Arguments:
    """Returns the arguments of a trial. Of the job's own, it takes the one that picks the class."""
    given = check_user_arguments(spec.engine.args, "engine.args")
    extra = {"load_format": "dummy", "model_impl": given.get("model_impl", "auto")}
    config = EngineConfig(spec, folder, "cpu", "bfloat16", 1, False, draft, extra)
    workload = _Workload(1, _ROOM_FOR_AN_IMAGE, 1, 1, images)
    return _arguments(config, workload) | {"enable_expert_parallel": False}


def _arguments(config: EngineConfig, workload: _Workload) -> Arguments:
    on_one_node = "mp" if config.tensor_parallel > 1 else "uni"
    sequences = min(workload.sequences, workload.batch_tokens)  # vLLM requires this.
    arguments: Arguments = {
        "model": str(config.folder),
        "trust_remote_code": config.spec.model.trust_remote_code,
        "load_format": "safetensors",
        # Otherwise vLLM prefers the params.json of a repository that also has Mistral's format.
        "config_format": "hf",
        "dtype": config.dtype,
        "tensor_parallel_size": config.tensor_parallel,
        "enable_expert_parallel": config.spec.parallelism.expert_parallel,
        "distributed_executor_backend": "ray" if config.spans_bundles else on_one_node,
        "worker_extension_cls": "quantcal_worker.engine.extension.Extension",
        **image_arguments(workload.images, 2 * max(workload.batch_tokens, workload.longest)),
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "enable_chunked_prefill": True,
        "max_model_len": workload.longest + _SPARE_POSITIONS,
        "max_num_batched_tokens": workload.batch_tokens,
        "max_num_seqs": sequences,
        "gpu_memory_utilization": config.spec.engine.gpu_memory_utilization,
        "use_tqdm_on_load": False,
    }
    if workload.has_tasks:  # With no tokenizer, vLLM would answer every task with an empty text.
        arguments |= {"skip_tokenizer_init": False, "tokenizer_mode": "hf"}
    if config.device == "cpu":
        arguments |= cpu_cache(workload.cached_tokens + _SPARE_POSITIONS, sequences)
    if config.device == "cuda":
        arguments |= kernel_choices()
    if config.draft:
        arguments["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 1}
    settings = arguments.get("additional_config", {}) | config.extra.get("additional_config", {})
    arguments |= config.extra | {"additional_config": settings}
    model = ModelConfig.read(config.folder)
    # No hook reaches into a source's MXFP4 experts, and only some GPUs run them in Triton.
    if config.device == "cpu" or model.has_mxfp4_experts:
        arguments.pop("moe_backend", None)
    if reader := READERS.get(arguments["load_format"].lower()):
        arguments["load_format"] = FORMAT_PREFIX + reader
    has_weights = arguments["load_format"] != "dummy"
    if has_weights and model.family.needs_unstacking(tensor_names(config.folder)):
        arguments["load_format"] = UNSTACKING_FORMAT  # No other loader can read these files.
    return arguments


def kernel_choices() -> Arguments:
    """Avoids FlashInfer's gated delta prefill, which vLLM picks even if it cannot be imported."""
    return {} if can_run_flashinfer() else {"gdn_prefill_backend": "triton"}


def tensor_names(folder: Path) -> dict[str, None]:
    """Reads the files that are there, and takes the index's word for those still on their way."""
    arrived = {path for path in weight_paths(folder) if path.exists()}
    files: list[Any] = [safe_open(path, "numpy") for path in sorted(arrived)]
    names = [name for file in files for name in file.keys()]  # noqa: SIM118
    late = (name for name, file in indexed_tensors(folder).items() if folder / file not in arrived)
    return dict.fromkeys([*names, *late])
