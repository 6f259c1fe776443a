"""Running a command to its end, and waiting for a condition."""

import shlex
import subprocess
import time


class CommandError(subprocess.CalledProcessError):
    """A failed command, with its output in the message."""

    def __str__(self):
        output = f"{self.stdout or ''}{self.stderr or ''}".strip()
        return f"`{shlex.join(self.cmd)}` exited with {self.returncode}:\n{output}"


def run(argv, *, check=True, stdin="", env=None, cwd=None, timeout=600):
    """Run `argv` on the host and return the completed process, with its output as text."""
    argv = [str(word) for word in argv]
    done = subprocess.run(
        argv, input=stdin, env=env, cwd=cwd, timeout=timeout, capture_output=True, text=True
    )
    if check and done.returncode:
        raise CommandError(done.returncode, argv, done.stdout, done.stderr)
    return done


def wait_until(condition, what, *, timeout=120, interval=0.5):
    """Return the first true value of `condition()`. A command that fails counts as "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        failure = None
        try:
            if value := condition():
                return value
        except CommandError as error:
            failure = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}") from failure
        time.sleep(interval)
