"""What a terminal and a log are shown while a stage runs."""

import os
import pty
import subprocess
import sys

from quantcal_worker import progress

TRACKING = """
import time
from quantcal_worker import progress
with progress.track("Working", 1000) as advance:
    for _ in range(3):
        time.sleep(0.1)
        advance(1)
"""


def test_a_terminal_gets_a_bar_with_the_time_left():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    subprocess.run([sys.executable, "-c", TRACKING], stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 2**16).decode(errors="replace")
    os.close(ours)
    os.close(theirs)
    assert "━" in shown
    assert "0:0" in shown


def test_a_log_gets_a_plain_line_for_each_tenth(capsys):
    with progress.track("Working", 1000) as advance:
        for _ in range(200):
            advance(5)
    lines = [line.partition(", 0:")[0] for line in capsys.readouterr().err.splitlines()]
    assert lines == [f"Working: {done:,} of 1,000" for done in range(100, 1001, 100)]
