"""Python loads this in each of the tests' pods, since the job's `pods.env` puts it on the path.

Three variables make a pod cheaper where its work is not what the test is about:

    TEST_IDLE_RAY    Ray's pods are placed and hold their GPUs, but never start Ray.
    TEST_STUB        `stub_replica` takes the place of vLLM, and Ray starts fewer processes.
    TEST_GATE        A stage does not start while this folder holds the file `hold-STAGE`.
"""

import gc
import os
import signal
import sys
import time
from pathlib import Path

# Each pod imports torch or Ray anew, and collecting garbage meanwhile takes a tenth of that time.
gc.set_threshold(100_000)

program, *arguments = [Path(word).name for word in sys.argv]

if program == "ray" and "TEST_IDLE_RAY" in os.environ:
    signal.pause()

if program == "quantcal" and "TEST_GATE" in os.environ:
    while Path(os.environ["TEST_GATE"], f"hold-{arguments[0]}").exists():
        time.sleep(0.1)

# Each of Ray's processes imports Ray anew. These two can wait, and on a busy machine they would
# take the CPU from those that a node gives only seconds to start.
if program == "log_monitor.py" or "ray.util.client.server" in sys.orig_argv:
    if "TEST_STUB" in os.environ:
        signal.pause()
    time.sleep(20)

if "TEST_STUB" in os.environ:
    os.environ["RAY_enable_worker_prestart"] = "0"  # noqa: SIM112

    import stub_replica

    # A rank imports vLLM only through these two modules.
    sys.modules["quantcal_worker.engine.replica"] = stub_replica
    sys.modules["quantcal_worker.engine.eval_engine"] = stub_replica

import ray_loopback  # noqa: E402, F401
