"""Turns vLLM's exceptions into stage errors, whose cause says whether a retry can help.

When a TP worker fails to start, vLLM logs why in that process and raises only "initialization
failed" in ours. So the worker leaves the cause in a file that we name.
"""

import logging
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.redact import one_line
from quantcal_worker.engine.cuda_toolkit import HOW_TO_INSTALL

_NOTE_VARIABLE = "QUANTCAL_FAILURE_NOTE"
_WORKER_LOGGER = "vllm.v1.executor.multiproc_executor"

# Errors from other processes arrive as text, so it is the text that is read.
_OUT_OF_MEMORY = ("out of memory", "No available memory", "KV cache is needed", "Free memory")
_UNLOADABLE = ("ValueError", "ValidationError", "NotImplementedError", "KeyError", "AssertionError")

KILLED_FOR_MEMORY = "running low on memory"
"""Ray says this when it kills a process to save the node. It is never about a GPU."""

_NOT_BUILT = ("no kernel image is available", "compiled with an unsupported toolchain")
_NO_KERNEL = (
    "Failed to find a kernel",
    "not supported for the current GPU",
    "MoE backend supports the deployment",
    "No valid attention backend",
    "FP8 KV cache is not supported",
)
"""vLLM says one of these if the GPU lacks a kernel, or if the kernels refuse a shape on any GPU."""

_NEEDS_A_TOOLKIT = re.compile(
    r"import of flashinfer halted|'flashinfer' is not a package|Could not find nvcc"
)
_UNUSABLE_DRIVER = (
    "driver on your system is too old",
    "driver version is insufficient",
    "unsupported display driver / cuda driver combination",
    "forward compatibility was attempted on non supported HW",
)

_PROFILING_DISTURBED = "Error in memory profiling"
"""vLLM says this when another process frees GPU memory during profiling. A retry helps."""


class LoadError(StageError):
    """vLLM refuses a model, or its settings."""


class NoKernelError(LoadError):
    """vLLM cannot run a scheme on this hardware, though it might on another GPU."""


class _NoteWriter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note = Path(os.environ.get(_NOTE_VARIABLE, ""))
        # The first failure is the cause. The other workers then fail for want of that one.
        if record.exc_info and note.is_file() and not note.stat().st_size:
            note.write_text(_describe(record.exc_info[1]))


def note_worker_failures() -> None:
    """Makes this TP worker write the cause of its failure where `explained_start` reads it."""
    logging.getLogger(_WORKER_LOGGER).addHandler(_NoteWriter())


@contextmanager
def explained_start(*, has_every_kernel: bool = True) -> Iterator[None]:
    lacking = _NOT_BUILT if has_every_kernel else _NOT_BUILT + _NO_KERNEL
    with tempfile.NamedTemporaryFile("r") as note:
        os.environ[_NOTE_VARIABLE] = note.name
        try:
            yield
        except Exception as error:
            text = note.read() or _describe(error)
            _refuse_if_out_of_memory(text)
            _refuse_if_cuda_is_lacking(text)
            if (
                any(sign in text for sign in _UNLOADABLE + _NO_KERNEL + _NOT_BUILT)
                and _PROFILING_DISTURBED not in text
            ):
                kind = NoKernelError if any(sign in text for sign in lacking) else LoadError
                raise kind(Cause.INVALID_MODEL, f"vLLM cannot load the model: {text}") from error
            raise StageError(Cause.WORKER_FAULT, f"vLLM failed to start: {text}") from error


@contextmanager
def explained_run() -> Iterator[None]:
    try:
        yield
    except StageError:
        raise
    except Exception as error:
        _refuse_if_out_of_memory(_describe(error))
        _refuse_if_cuda_is_lacking(_describe(error))
        cause = (
            Cause.INVALID_MODEL if isinstance(error, NotImplementedError) else Cause.WORKER_FAULT
        )
        raise StageError(cause, f"vLLM failed: {_describe(error)}") from error


def _refuse_if_out_of_memory(text: str) -> None:
    if KILLED_FOR_MEMORY in text:
        raise StageError(Cause.OUT_OF_MEMORY, text)
    if any(sign in text for sign in _OUT_OF_MEMORY):
        raise StageError(
            Cause.OUT_OF_GPU_MEMORY,
            "the GPU ran out of memory: raise parallelism.tensorParallel (for a checkpoint, "
            "verification.tensorParallel), lower engine.maxBatchedTokens or dataset.maxLength, "
            f"or adjust engine.gpuMemoryUtilization. vLLM said: {text}",
        )


def _refuse_if_cuda_is_lacking(text: str) -> None:
    if any(sign in text for sign in _UNUSABLE_DRIVER):
        raise StageError(Cause.CUDA_UNAVAILABLE, f"the NVIDIA driver cannot run vLLM: {text}")
    # A list of every kernel that was passed over names FlashInfer, whatever the real cause is.
    if _NEEDS_A_TOOLKIT.search(text) and not any(sign in text for sign in _NO_KERNEL):
        raise StageError(
            Cause.CUDA_UNAVAILABLE,
            "the model, or a backend that the job names, needs kernels that are compiled with "
            f"nvcc. {HOW_TO_INSTALL}. vLLM said: {text}",
        )


def _describe(error: BaseException | None) -> str:
    error = getattr(error, "cause", error)  # Ray's wrapper puts a traceback first.
    return f"{type(error).__name__}: {one_line(error, 500)}"
