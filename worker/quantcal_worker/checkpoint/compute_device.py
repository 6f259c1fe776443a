"""Chooses where the quantizer computes: on a GPU if there is one, or else on several cores."""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Final, TypeVar

import torch

from quantcal_worker.common.lookahead import map_ahead

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MOST_CORES: Final = 8
"""More cores than this would only wait for the GIL. More pods do help."""
_M_MMAP_THRESHOLD: Final = -3


class ComputeDevice:
    """Runs the arithmetic: on a GPU one piece at a time, and on a CPU one on each core."""

    def __init__(
        self, device: torch.device, pool: ThreadPoolExecutor, workers: int, threads: int
    ) -> None:
        self.device, self._pool, self._workers = device, pool, workers
        self._threads = threads
        """What torch was allowed before, as by OMP_NUM_THREADS."""
        self.chunk_weights = 2**26 if device.type == "cuda" else 2**20
        """How many weights are rounded at once: few for a core's cache, many for a GPU."""
        self._load = _Load(workers)

    @property
    def busy_seconds(self) -> float:
        return self._load.seconds

    def map(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        def timed(item: _Item) -> _Result:
            with self._load.of(1):
                return work(item)

        return self._pool.map(timed, items)

    def aside(
        self, work: Callable[[_Item], _Result], items: Iterable[_Item], *, most: int
    ) -> Iterator[_Result]:
        """Works on up to `most` items while the caller keeps a GPU busy. A CPU has no core left."""
        if self.device.type == "cuda":
            return map_ahead(work, items, threads=1, most=most)
        return map(work, items)

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Gives the whole device to this thread, for work that comes in large matmuls."""
        torch.set_num_threads(min(self._workers, self._threads))
        try:
            with self._load.of(self._workers):
                yield
        finally:
            torch.set_num_threads(1)


class _Load:
    """Adds up the time for which the workers are busy, on average. None is busy twice at once."""

    def __init__(self, workers: int) -> None:
        self.seconds, self._workers, self._busy = 0.0, workers, 0
        self._since, self._lock = time.monotonic(), threading.Lock()

    @contextmanager
    def of(self, workers: int) -> Iterator[None]:
        self._change(workers)
        try:
            yield
        finally:
            self._change(-workers)

    def _change(self, workers: int) -> None:
        with self._lock:
            now = time.monotonic()
            self.seconds += (now - self._since) * min(self._busy / self._workers, 1)
            self._since, self._busy = now, self._busy + workers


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
            yield ComputeDevice(torch.device("cuda" if on_gpu else "cpu"), pool, cores, threads)
    finally:
        torch.set_num_threads(threads)


def _return_freed_memory() -> None:
    """Makes glibc give freed blocks back to the system.

    By default it keeps blocks of up to 32 MiB in each thread's heap, which then grows with the
    model. A CPU reuses them for its next chunk, but with a GPU they are never used again.
    """
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
