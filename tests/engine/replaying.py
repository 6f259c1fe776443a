"""Runs the `quantcal` command with a stub in vLLM's place, for the tests of Ray and of signals.

Usage: python -m tests.engine.replaying ARGUMENTS. Everything else is real. The stub returns the
partial results that `record` has copied from a real run, and obeys files beside the job file:

- `SIGSTOP` or `SIGKILL`: the next rank to start a unit deletes the file, and gets that signal.
- `hold`: once a partial result is stored, no unit ends.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from quantcal_worker import cli
from quantcal_worker.calibration.rank import Rank
from quantcal_worker.stages import calibrate

COMMAND = [sys.executable, "-m", __spec__.name]


def partials(output):
    return sorted(output.glob("work/*/partials/*.safetensors"))


def record(output, job):
    """Gives the stubs of a job the partial results in a finished job's output."""
    (job.parent / "recorded").mkdir()
    for unit, file in enumerate(partials(output)):
        shutil.copy(file, job.parent / "recorded" / str(unit))


class ReplayingReplica:
    def __init__(self, output):
        self.output, self.folder = output, output.parent

    def run(self, unit, samples):
        assert [len(ids) for ids in samples] == list(unit.lengths)
        for each in (signal.SIGSTOP, signal.SIGKILL):
            with suppress(FileNotFoundError):
                (self.folder / each.name).unlink()
                os.kill(os.getpid(), each)
        while (self.folder / "hold").exists() and partials(self.output):
            time.sleep(0.1)
        yield unit.tokens
        return [(self.folder / "recorded" / str(unit.index)).read_bytes()]

    def finish(self):
        """No step is ever left."""


class ReplayingRank(Rank):
    def __init__(self, job):
        super().__init__(job)
        self.replica = ReplayingReplica(Path(job.spec.output.uri))

    def load(self, *_, **__):
        """There is no engine to start."""


if __name__ == "__main__":
    calibrate.Rank = ReplayingRank
    cli.main()
