"""Chooses where the quantizer computes: on a GPU if there is one, or else on several cores."""

import ctypes
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Final

import torch

_MOST_CORES: Final = 8
"""More cores than this would only wait for the GIL. More pods do help."""
_M_MMAP_THRESHOLD: Final = -3


@dataclass(frozen=True)
class ComputeDevice:
    device: torch.device
    pool: ThreadPoolExecutor
    chunk_weights: int
    """The number of weights that are rounded at once: few for a core's cache, many for a GPU."""


@contextmanager
def open_compute_device(*, allow_gpu: bool) -> Iterator[ComputeDevice]:
    on_gpu = allow_gpu and torch.cuda.is_available()
    cores = 1 if on_gpu else min(_MOST_CORES, len(os.sched_getaffinity(0)))
    # Each core takes whole chunks. Split over cores, the many small steps would mostly wait for
    # each other, and a sum would depend on how many cores there are.
    threads = torch.get_num_threads()
    if on_gpu:
        _return_freed_memory()
    torch.set_num_threads(1)
    # vLLM leaves this thread on a stream of its own, where it would fetch the other threads'
    # results before they are computed.
    stream = torch.cuda.stream(torch.cuda.default_stream()) if on_gpu else nullcontext()
    try:
        with stream, ThreadPoolExecutor(cores) as pool:
            yield ComputeDevice(
                torch.device("cuda" if on_gpu else "cpu"), pool, 2**26 if on_gpu else 2**20
            )
    finally:
        torch.set_num_threads(threads)


def _return_freed_memory() -> None:
    """Makes glibc give freed blocks back to the system.

    By default it keeps blocks of up to 32 MiB in each thread's heap, which then grows with the
    model. A CPU reuses them for its next chunk, but with a GPU they are never used again.
    """
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
