"""Writes the shell command that serves the checkpoint on the kind of machine that ran the job."""

import json
import shlex
from collections.abc import Iterator
from typing import Final

from quantcal_api import locations
from quantcal_worker.engine import environment
from quantcal_worker.engine.arguments import Arguments, kernel_choices
from quantcal_worker.engine.devices import resolve_device
from quantcal_worker.engine.user_arguments import check_user_arguments
from quantcal_worker.plan.types import Device
from quantcal_worker.storage import claim_path
from quantcal_worker.verification.eval_run import checkpoint_dtype
from quantcal_worker.workspace.context import JobContext

_VARIABLES: Final = {
    "cpu": ("CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET", "VLLM_CPU_OMP_THREADS_BIND"),
    "cuda": ("VLLM_USE_FLASHINFER_SAMPLER",),
}
"""The variables that a server needs beside the one that turns on our plugin. On a GPU that plugin
keeps vLLM from kernels that need a CUDA toolkit, if there is none."""

_CPU_ARGUMENTS: Final[Arguments] = {
    "enforce_eager": True,
    # Left alone, vLLM would take most of the machine's memory.
    "kv_cache_memory_bytes": 2**30,
    "max_model_len": "auto",
}


def serve_command(job: JobContext) -> str:
    """Returns the command, after a comment line for each thing that its user must see to."""
    layout = job.layout
    uri, comments, words = locations.model_uri(job.spec.output), [], []
    arguments = _needed_arguments(job)
    if on_claim := locations.split_claim(uri):
        uri = str(claim_path(on_claim[0]) / on_claim[1])
        comments.append("# Mount the claim as the job's pods did.")
    elif "://" in uri:
        arguments["load_format"] = "runai_streamer"
        comments.append("# Reading from a bucket needs vllm[runai], and the bucket's credentials.")
    if unknown := layout.format.unknown_to_vllm(layout.plan):
        comments.append(f"# Not for stock vLLM: this needs an engine that loads {unknown}.")
    else:
        device = _device(job)
        variables = environment.variables(device)
        words = [f"{name}={shlex.quote(variables[name])}" for name in _variable_names(device)]
        arguments |= _vllm_arguments(job, device)
    return "\n".join([*comments, " ".join([*words, _server(job, uri, arguments)])])


def portable_serve_command(job: JobContext) -> str:
    """Returns the command for the checkpoint's own folder, with nothing of the job's machines."""
    arguments = _needed_arguments(job)
    if job.layout.source.config.has_mxfp4_experts:
        # Other kernels serve noise. Planning has held this to the names of those that do not.
        given = check_user_arguments(job.spec.verification.args, "verification.args")
        arguments |= {name: value for name, value in given.items() if name == "moe_backend"}
    return _server(job, ".", arguments)


def _needed_arguments(job: JobContext) -> Arguments:
    arguments = job.layout.format.engine_arguments(job.layout.plan)
    return arguments | ({"trust_remote_code": True} if job.spec.model.trust_remote_code else {})


def _server(job: JobContext, model: str, arguments: Arguments) -> str:
    format_, size = job.layout.format, _tensor_parallel(job)
    words = [format_.SERVER.format(model=shlex.quote(model), size=size)]
    if job.spec.parallelism.expert_parallel:
        words.append(format_.EXPERT_PARALLEL.format(size=size))
    return " ".join([*words, *map(shlex.quote, _flags(arguments))])


def _device(job: JobContext) -> Device:
    plan = job.plan
    settings = plan.verification.baseline if plan.verification else plan.engine_settings
    return settings.device if settings else resolve_device(job.spec.engine.device)


def _variable_names(device: Device) -> list[str]:
    return [environment.DEVICE_VARIABLE, *_VARIABLES[device]]


def _vllm_arguments(job: JobContext, device: Device) -> Arguments:
    arguments = dict(_CPU_ARGUMENTS) if device == "cpu" else kernel_choices()
    if not job.layout.source.has_tokenizer:
        arguments["skip_tokenizer_init"] = True
    planned = job.plan.verification
    if planned and (dtype := checkpoint_dtype(planned.baseline, job.layout)) != "auto":
        arguments["dtype"] = dtype
    arguments |= check_user_arguments(job.spec.verification.args, "verification.args")
    if device == "cpu":
        arguments.pop("moe_backend", None)
    return arguments


def _tensor_parallel(job: JobContext) -> int:
    if job.plan.verification:
        return job.plan.verification.tensor_parallel
    sizes = job.layout.plan.tensor_parallel_sizes
    return max(size for size in sizes if size <= job.spec.parallelism.tensor_parallel)


def _flags(arguments: Arguments) -> Iterator[str]:
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield from (f"--{flag}", value if isinstance(value, str) else json.dumps(value))
