"""Long-running processes, recorded on disk so that any later run can stop them, and only them."""

import contextlib
import os
import signal
from pathlib import Path

from tests.support.commands import wait_until

from .paths import BIN, LOGS, STATE

RECORDS = STATE / "daemons"


def environment(**settings):
    """A bare environment: the caller's proxies and cloud credentials stay out of the cluster."""
    # With Go's default, these programs spend a quarter of their time collecting garbage.
    return {"PATH": f"{BIN}:{os.environ['PATH']}", "HOME": str(STATE), "GOGC": "300", **settings}


def start(name, argv, **settings):
    """Start a process that outlives this one, with `settings` in its environment."""
    RECORDS.mkdir(exist_ok=True)
    argv = [str(word) for word in argv]
    streams = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_OPEN, 1, log_file(name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644),
        (os.POSIX_SPAWN_DUP2, 1, 2),
    ]
    pid = os.posix_spawnp(argv[0], argv, environment(**settings), file_actions=streams, setsid=True)
    (RECORDS / name).write_text(f"{pid} {_identity(pid)}")


def pid_of(name):
    """The process's id while it runs; None once it has ended or another process has its id."""
    try:
        pid, identity = (RECORDS / name).read_text().split()
    except (FileNotFoundError, ValueError):
        return None
    return int(pid) if _identity(pid) == identity else None


def stop(name):
    if pid := pid_of(name):
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):  # An earlier run's process is not our child.
            os.waitpid(pid, 0)
        wait_until(lambda: not pid_of(name), f"{name} to end", interval=0.05)
    (RECORDS / name).unlink(missing_ok=True)


def recorded():
    return sorted(record.name for record in RECORDS.glob("*"))


def wait_for(name, ready):
    """Wait until `ready()`, and fail at once with the log's end if the process dies first."""

    def alive_and_ready():
        if not pid_of(name):
            raise RuntimeError(f"{name} ended. From {log_file(name)}:\n{log_tail(name)}")
        return ready()

    wait_until(alive_and_ready, f"{name} to be ready (logs: {LOGS})", timeout=180)


def log_file(name):
    return LOGS / f"{name}.log"


def log_tail(name, lines=20):
    return "\n".join(log_file(name).read_text(errors="replace").splitlines()[-lines:])


def _identity(pid):
    """The boot and the clock tick at which a live process began, which a reused id never shares."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return None
    fields = stat.rpartition(")")[2].split()
    state, start_time = fields[0], fields[19]
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None if state == "Z" else f"{boot}/{start_time}"
