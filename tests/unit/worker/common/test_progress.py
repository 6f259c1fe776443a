"""What a terminal and a log are shown while a stage runs."""

import os
import pty
import subprocess
import sys
import time

from quantcal_worker.common import progress

TRACKING = """
import sys, time
from quantcal_worker.common import progress
from quantcal_worker.common.redact import masked_output
with masked_output(), progress.track("Working", 1000) as advance:
    progress.warn("ours \\x1b]0;title\\x07")
    print("theirs \\x1bc", file=sys.stderr)
    for _ in range(3):
        time.sleep(0.1)
        advance(1)
"""


def test_a_terminal_gets_our_colours_and_a_bar_and_no_escape_of_anyone_elses():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    environment.pop("NO_COLOR", None)
    subprocess.run([sys.executable, "-c", TRACKING], stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 2**16).decode(errors="replace")
    os.close(ours)
    os.close(theirs)
    assert "━" in shown
    assert "0:0" in shown
    assert "\x1b[33mwarning: ours \\x1b]0;title\\x07\x1b[0m" in shown
    assert "theirs \\x1bc" in shown
    assert "\\x1b[" not in shown


def test_a_log_gets_a_plain_line_for_each_tenth(capsys):
    with progress.track("Working", 1000) as advance:
        for _ in range(200):
            advance(5)
    lines = [line.partition(", 0:")[0] for line in capsys.readouterr().err.splitlines()]
    assert lines == [f"Working: {done:,} of 1,000" for done in range(100, 1001, 100)]


def test_a_log_hears_of_a_step_that_takes_long_and_of_nothing_after_the_end(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    heard, deadline = "", time.monotonic() + 10
    with progress.track("Working", 1000, 7):
        while "Working: 7 of 1,000" not in heard:
            assert time.monotonic() < deadline
            time.sleep(0.01)
            heard += capsys.readouterr().err
    capsys.readouterr()
    time.sleep(0.05)
    assert capsys.readouterr().err == ""
