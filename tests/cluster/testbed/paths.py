"""Where the test cluster keeps its programs and its state, all outside the checkout."""

import hashlib

from tests.support.installing import CACHE

BIN = CACHE / "bin"

# Emptied by each start and not by a stop, so that the last run's logs can still be read.
STATE = CACHE / "state"
LOGS = STATE / "logs"

# Network namespaces and cgroups are named machine-wide: each cache folder gets names of its own.
NAME = "quantcal-" + hashlib.sha256(bytes(CACHE)).hexdigest()[:6]
