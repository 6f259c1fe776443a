"""Decides which of vLLM's engine arguments a user may set."""

import re
from collections.abc import Iterator
from typing import Any

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.redact import mask
from quantcal_worker.common.spelling import spell

_REFUSED = {
    "would hide tokens from the hooks that measure the model": """
        enable_prefix_caching kv_transfer_config kv_sharing_fast_prefill kv_offloading_size
        enforce_eager compilation_config optimization_level cudagraph_capture_sizes
        max_cudagraph_capture_size moe_backend kernel_config""",
    "would change the values that are measured": """
        quantization quantization_config kv_cache_dtype enable_lora runner convert model_weights
        hf_config_path config_format hf_overrides model_class_overrides""",
    "would split the model in a way that the statistics do not follow": """
        pipeline_parallel_size enable_eplb enable_dbo data_parallel_size
        decode_context_parallel_size prefill_context_parallel_size""",
    "would change the planned batches": """
        max_num_seqs max_model_len enable_chunked_prefill scheduler_cls
        long_prefill_token_threshold speculative_config spec_method spec_model
        async_scheduling_depth max_num_active_seqs max_num_scheduled_tokens watermark""",
    "would run code without model.trustRemoteCode": """
        logits_processors reasoning_parser_plugin io_processor_plugin logging_config""",
    "is set from the job's other fields": """
        model revision dtype tensor_parallel_size enable_expert_parallel gpu_memory_utilization
        max_num_batched_tokens distributed_executor_backend worker_cls worker_extension_cls
        skip_tokenizer_init""",
}

READERS = {
    "auto": "safetensors",
    "hf": "safetensors",
    "safetensors": "safetensors",
    "fastsafetensors": "fastsafetensors",
    "instanttensor": "instanttensor",
}
"""The load formats that a user may ask for, and how each reads the files that we choose."""

_KERNEL_CHOICES = {"moe_backend", "kernel_config"}
"""Verification may set these, because it attaches no calibration hooks to the checkpoint."""

# Many arguments are about the model's tokens or keys, so those words alone say nothing.
_CREDENTIAL_NAME = re.compile(
    r"secret|password|credential|authorization|^token$"
    r"|(^|_)(hf|hub|api|auth|access|account|session|bearer|sas|private)_?(token|key)($|_)"
)


def check_user_arguments(arguments: dict[str, Any], field: str) -> dict[str, Any]:
    """Checks the arguments in the spec field `field`, and returns them as vLLM spells them."""
    spelt = {spell(name): value for name, value in arguments.items()}
    if problem := next(_problems(spelt, field), None):
        raise StageError(Cause.INVALID_SPEC, f"{field}: {problem}")
    return spelt


def _problems(arguments: dict[str, Any], field: str) -> Iterator[str]:
    for argument, content in arguments.items():
        for name, value in _entries(argument, content):
            if _CREDENTIAL_NAME.search(name) or (isinstance(value, str) and mask(value) != value):
                yield (
                    f"{argument} carries a credential, which would be stored in the plan and the "
                    "manifest. Use storage.secretName, or environment variables outside a cluster"
                )
            if name == "trust_remote_code":
                yield f"remove {name}, and use model.trustRemoteCode"
    names = set(arguments)
    if field == "verification.args":
        names -= _KERNEL_CHOICES
        for name in sorted(names & {"load_format", "model_loader_extra_config"}):
            yield f"remove {name}: the checkpoint has a loader that notices missing tensors"
    for reason, refused in _REFUSED.items():
        for name in sorted(names & set(refused.split())):
            yield f"remove {name}, which {reason}"
    if str(arguments.get("load_format")).lower() == "dummy":
        yield "use engine.dummyWeights for that"
    if str(arguments.get("load_format", "auto")).lower() not in READERS:
        yield f"load_format must be one of {', '.join(READERS)}: others would load other files"
    if "HPC_ATTN" in repr(arguments).upper():
        yield "remove HPC_ATTN, which would show us keys before their norm and RoPE"


def _entries(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the settings at every depth, because vLLM passes nested ones to other libraries."""
    yield name, value
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _entries(spell(key), inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _entries(name, inner)
