"""Tells from what vLLM raises whether a retry can help.

When a TP worker fails to start, vLLM logs why in that process and raises only "initialization
failed" in ours. So the worker leaves the cause in a file that we name.
"""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantcal_api.outcome import Cause
from quantcal_worker.errors import StageError
from quantcal_worker.masking import one_line

_NOTE_VARIABLE = "QUANTCAL_FAILURE_NOTE"
_WORKER_LOGGER = "vllm.v1.executor.multiproc_executor"

# Errors from other processes arrive as text, so it is the text that is read.
_OUT_OF_MEMORY = ("out of memory", "No available memory", "KV cache is needed", "Free memory")
_UNLOADABLE = ("ValueError", "ValidationError", "NotImplementedError", "KeyError", "AssertionError")

KILLED_FOR_MEMORY = "running low on memory"
"""Ray's words when it kills a process to save the node. They are never about a GPU."""

_NOT_BUILT = ("no kernel image is available", "compiled with an unsupported toolchain")
_NO_KERNEL = (
    "Failed to find a kernel",
    "not supported for the current GPU",
    "MoE backend supports the deployment",
    "No valid attention backend",
)
"""These may also mean that the kernels refuse a shape, which they would on any GPU."""

_DISTURBED = "Error in memory profiling"
"""Another process freed GPU memory at the wrong moment."""


class LoadError(StageError):
    """vLLM refuses a model, or its settings."""


class NoKernelError(LoadError):
    """vLLM cannot run a scheme on this hardware, though it might on other."""


class _NoteWriter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note = Path(os.environ.get(_NOTE_VARIABLE, ""))
        # The first failure is the cause. The other workers then fail for want of that one.
        if record.exc_info and note.is_file() and not note.stat().st_size:
            note.write_text(_describe(record.exc_info[1]))


def note_worker_failures() -> None:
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
            if (
                any(sign in text for sign in _UNLOADABLE + _NO_KERNEL + _NOT_BUILT)
                and _DISTURBED not in text
            ):
                kind = NoKernelError if any(sign in text for sign in lacking) else LoadError
                raise kind(Cause.INVALID_MODEL, f"vLLM cannot load the model: {text}") from error
            raise StageError(Cause.WORKER_FAULT, f"vLLM failed to start: {text}") from error


@contextmanager
def explained_run() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _refuse_if_out_of_memory(_describe(error))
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


def _describe(error: BaseException | None) -> str:
    error = getattr(error, "cause", error)  # Ray's wrapper puts a traceback first.
    return f"{type(error).__name__}: {one_line(error, 500)}"
