"""The quick tier: no engine and no cluster."""

import gc
import os

import pytest

# Before torch is imported. On tensors this small, more threads would only spin, waiting for each
# other and for the other test process.
os.environ["OMP_NUM_THREADS"] = "1"
# By default the collector would walk all that torch and transformers import, again and again.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _no_fsync(monkeypatch):
    """A whole job syncs dozens of files, which only a loss of power would show."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
