"""Tells the user how far a stage is: a bar on a terminal, plain lines elsewhere."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import IO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, Task

from quantcal_worker.common.redact import masked_output, printable, real_stderr


class _Console(Console):
    """Writes past `masked_output`, which would escape our own colours and bars."""

    @property
    def file(self) -> IO[str]:
        return real_stderr()

    @file.setter
    def file(self, new_file: IO[str]) -> None:
        raise AttributeError("this console always writes to stderr")


_console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_LINES = 10
_QUIET_SECONDS = 30
"""A log gets `_LINES` lines for a task, and one more whenever it has been quiet this long."""
_ESTIMATE_SECONDS = 3600
"""The period from which the time left is estimated. Even slow units end within it."""


def say(text: str) -> None:
    _console.print(printable(text))


def warn(text: str) -> None:
    _console.print(f"warning: {printable(text)}", style="yellow")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def track(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount of work done."""
    columns = (SpinnerColumn(), *Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(
        *columns,
        console=_console,
        disable=not _console.is_terminal,
        speed_estimate_period=_ESTIMATE_SECONDS,
    )
    # While it shows a bar, rich sends what libraries print to the console, past the outer mask.
    with bar, masked_output():
        task = bar.add_task(label, total=total, completed=done)
        with _logging(bar.tasks[0]) if bar.disable else nullcontext(lambda: None) as log:

            def advance(amount: int) -> None:
                bar.advance(task, amount)
                log()

            yield advance


@contextmanager
def _logging(task: Task) -> Iterator[Callable[[], None]]:
    """Yields a function to call when the task has moved. A thread logs while it stands still."""
    said, when = int(task.completed), time.monotonic()
    total, lock, ended = int(task.total or 1), threading.Lock(), threading.Event()

    def log() -> None:
        nonlocal said, when
        with lock:
            now = int(task.completed)
            is_new_step = now * _LINES // total > said * _LINES // total
            if is_new_step or time.monotonic() - when >= _QUIET_SECONDS:
                left = task.time_remaining
                rest = f", {timedelta(seconds=left)} left" if left else ""
                say(f"{task.description}: {now:,} of {total:,}{rest}")
                said, when = now, time.monotonic()

    def log_while_quiet() -> None:
        while not ended.wait(when + _QUIET_SECONDS - time.monotonic()):
            log()

    thread = threading.Thread(target=log_while_quiet, daemon=True)
    thread.start()
    try:
        yield log
    finally:
        ended.set()
        thread.join()
