"""Ends a command with one message for the user, an exit code and an outcome for the operator."""

import os
import signal
import sys
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any, NoReturn

from quantcal_api.outcome import Cause, ExitCode, Failure, Outcome
from quantcal_worker.common import progress
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.redact import masked_output, printable, printable_traceback

_LONGEST_MESSAGE = 600
"""The characters that fit, escaped as JSON, in Kubernetes' termination message of 4,096 bytes."""


def exits(command: Callable[..., Outcome | None]) -> Callable[..., NoReturn]:
    """Makes a command exit with its outcome, which also goes to its `outcome_file` argument."""

    @wraps(command)
    def wrapper(**arguments: Any) -> NoReturn:
        _run_and_exit(partial(command, **arguments), arguments.get("outcome_file"))

    return wrapper


def _run_and_exit(action: Callable[[], Outcome | None], outcome_file: Path | None) -> NoReturn:
    # Unwinding stops the processes that we started. PID 1 would otherwise ignore SIGTERM.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if outcome_file and not os.access(outcome_file.parent, os.X_OK):
        progress.say(f"error: --outcome-file needs a folder at {outcome_file.parent}")
        sys.exit(Cause.INVALID_SPEC.exit_code)
    with masked_output():
        try:
            outcome = action() or Outcome()
        except KeyboardInterrupt:
            progress.say("Interrupted. Stored work is kept, and the same command resumes from it")
            sys.exit(128 + signal.SIGINT)
        except StageError as error:
            outcome = Outcome(failure=error.failure, progressed=error.progressed)
        except Exception as error:
            # The traceback is written whole, so that a secret of several lines is masked.
            sys.stderr.write(printable_traceback(error))
            message = f"{type(error).__name__}: {error}"
            outcome = Outcome(failure=Failure(cause=Cause.WORKER_FAULT, message=message))
        if outcome.failure:
            outcome = outcome.replace(failure=_announced(outcome.failure))
    if outcome_file:
        outcome_file.write_text(outcome.model_dump_json(exclude_none=True), encoding="utf-8")
    sys.exit(outcome.failure.cause.exit_code if outcome.failure else ExitCode.DONE)


def show(text: str) -> None:
    """Prints to stdout. A closed pipe, as after `| head`, does not change the exit code."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _announced(failure: Failure) -> Failure:
    message = printable(failure.message)
    progress.say(message if failure.cause is Cause.NEXT_ROUND else f"error: {message}")
    return failure.replace(message=message[:_LONGEST_MESSAGE])
