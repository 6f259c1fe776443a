"""Tells the user how far a stage is: a bar on a terminal, plain lines elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    _console.print(text)


def warn(text: str) -> None:
    _console.print(f"warning: {text}", style="yellow")


@contextmanager
def track(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount of work done."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=_console, disable=not _console.is_terminal) as bar:
        task = bar.add_task(label, total=total, completed=done)

        def advance(amount: int) -> None:
            bar.advance(task, amount)
            if bar.disable:
                say(f"{label}: {bar.tasks[0].completed:,} of {total:,}")

        yield advance
