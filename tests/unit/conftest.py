"""The quick tier: no engine and no cluster."""

import gc
import os

# Before torch is imported. On tensors this small, more threads would only spin, waiting for each
# other and for the other test process.
os.environ["OMP_NUM_THREADS"] = "1"
# By default the collector would walk all that torch and transformers import, again and again.
gc.set_threshold(50_000)
