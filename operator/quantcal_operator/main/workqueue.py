"""Runs a job's reconcile when the job was added or is due, and never two of them at once."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Final

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_SECONDS: Final = 30.0


class WorkQueue:
    """Keeps a task for each job that is not at rest. Adds during a reconcile cause one more."""

    def __init__(
        self, reconcile: Callable[[str, str], float | None], first_backoff_seconds: float = 1.0
    ) -> None:
        self._reconcile = reconcile
        self._first_backoff_seconds = first_backoff_seconds
        self._dirty: dict[tuple[str, str], asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping = False

    def add(self, namespace: str, name: str) -> None:
        if (namespace, name) not in self._dirty:
            self._dirty[namespace, name] = asyncio.Event()
            task = asyncio.create_task(self._process(namespace, name))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._dirty[namespace, name].set()

    async def stop(self) -> list[tuple[str, str]]:
        """Waits for the running reconciles, and returns the jobs that are not at rest."""
        self._stopping = True
        for dirty in self._dirty.values():
            dirty.set()
        await asyncio.gather(*self._tasks)
        return list(self._dirty)

    async def _process(self, namespace: str, name: str) -> None:
        dirty = self._dirty[namespace, name]
        backoff = self._first_backoff_seconds
        while not self._stopping:
            dirty.clear()
            try:
                due = await asyncio.to_thread(self._reconcile, namespace, name)
                backoff = self._first_backoff_seconds
            except Exception:
                job = f"{namespace}/{name}"
                log.exception(
                    "%s: reconcile failed; retry in %g s", job, backoff, extra={"job": job}
                )
                due, backoff = backoff, min(2 * backoff, _LONGEST_BACKOFF_SECONDS)
            if due is None and not dirty.is_set():
                del self._dirty[namespace, name]
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(due):
                    await dirty.wait()
