"""A run that is interrupted or loses ranks keeps its units, and ends with the same bytes."""

import os
import signal
import subprocess

import psutil

from tests.engine import replaying
from tests.engine.comparing import statistics_files
from tests.engine.replaying import partials
from tests.support.commands import wait_until
from tests.support.isolation import isolated
from tests.support.jobs import QUANTCAL, contents, run_command, run_here


def wait_for_a_partial(process, output):
    wait_until(lambda: partials(output) or process.poll(), "a unit", timeout=600, interval=0.02)
    assert process.returncode is None


def assert_resumes(job, clean):
    """The job's stored units must not be run again, and it must end with the bytes of `clean`."""
    output = job.parent / "out"
    kept = {file: file.stat().st_mtime_ns for file in partials(output)}
    assert 0 < len(kept) < len(partials(clean))
    run_here(job)
    assert {file: file.stat().st_mtime_ns for file in kept} == kept
    for folder in ("calibration", "model"):
        assert contents(output / folder) == contents(clean / folder)


def test_a_killed_run_resumes_and_gives_the_same_bytes(job, output):
    path = job("llama", output={"keepWork": True})
    with subprocess.Popen([*QUANTCAL, "run", path]) as process:
        wait_for_a_partial(process, path.parent / "out")
        process.kill()
    assert_resumes(path, output("llama"))


def test_ctrl_c_stops_every_process_and_loses_no_stored_unit(job, output):
    path = job("llama", parallelism={"dataParallel": 2}, output={"keepWork": True})
    replaying.record(output("llama"), path)
    (path.parent / "hold").touch()
    with psutil.Popen(
        [*isolated(), *replaying.COMMAND, "run", path],
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        # A job in the background of a shell inherits that it ignores the signal.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_for_a_partial(process, path.parent / "out")
        started = process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
        log = process.stderr.read()
    assert (process.returncode, "Traceback" in log) == (130, False), log
    assert log.splitlines()[-1].startswith("Interrupted")
    assert len(started) > 4
    _, alive = psutil.wait_procs(started, timeout=5)
    assert [each.cmdline() for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []

    path.write_text(path.read_text().replace("dataParallel: 2", "dataParallel: 1"))
    assert_resumes(path, output("llama"))


def test_a_killed_rank_and_a_silent_one_leave_the_bytes_of_a_clean_run(job, output):
    """The first rank to take a unit is stopped, and the second is killed.

    The private cluster has exactly six devices, so no rank may hold more than its two.
    """
    parallelism = {"dataParallel": 3, "tensorParallel": 2, "unitTimeoutSeconds": 8}
    path = job("llama", parallelism=parallelism)
    replaying.record(output("llama"), path)
    for name in ("SIGSTOP", "SIGKILL"):
        (path.parent / name).touch()
    log = run_command("run", path, prefix=isolated(), program=replaying.COMMAND).stderr
    assert log.count("is lost, and the others go on") == 2, log
    assert "no answer in 8 s" in log
    assert statistics_files(path.parent / "out") == statistics_files(output("llama"))
