import gc
import importlib
import multiprocessing
import time
from functools import cache

import pytest

from tests.support import reference
from tests.support.jobs import LENGTHS, SEARCH, run_here, write_job
from tests.support.models import write_tiny_model
from tests.support.rows import token_rows, write_token_rows


@pytest.fixture(scope="session", autouse=True)
def _frozen_heap():
    """Keeps the heap frozen once vLLM has frozen it, which it does whenever an engine has started.

    vLLM collects garbage ten times for each engine, and with the heap thawed that takes several
    times as long as a tiny job. The price is that cycles among old engines' objects stay.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "unfreeze", lambda: None)
        yield


@pytest.fixture
def forked_tp_workers(monkeypatch):
    """Makes vLLM fork its TP workers from this process, so that none has to import vLLM."""
    importlib.import_module("quantcal_worker.engine.cpu.worker")
    forking = multiprocessing.get_context("fork")
    monkeypatch.setattr("vllm.v1.executor.multiproc_executor.get_mp_context", lambda: forking)
    # The workers would spin while they wait, on cores that the others need.
    monkeypatch.setattr(
        "vllm.distributed.device_communicators.shm_broadcast.sched_yield", lambda: time.sleep(0.002)
    )


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return write_token_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", LENGTHS)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return cache(lambda family: write_tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def seen_by_transformers(model):
    return cache(lambda family: reference.observe(model(family), token_rows(LENGTHS)))


@pytest.fixture(scope="session")
def job(tmp_path_factory, model, rows):
    """Writes the whole job for a family, in a new folder."""

    def write(family, granularity="per-tensor", form="compressed-tensors", **sections):
        # No KV scale can be written for MLA.
        kv_scales = {} if family == "deepseek_v3" else {"kvCache": {}}
        sections["quantization"] = {"scheme": "fp8-static", "format": form} | kv_scales
        return write_job(
            tmp_path_factory.mktemp("job"),
            model(family),
            rows,
            calibration={"kvCache": {"granularity": granularity, "search": SEARCH}},
            **sections,
        )

    return write


@pytest.fixture(scope="session")
def output(job):
    """Returns the output of an undisturbed run at DP=1 and TP=1, made once, with its work."""
    finished = cache(lambda *settings: run_here(job(*settings, output={"keepWork": True})))
    return lambda family, granularity="per-tensor", form="compressed-tensors": finished(
        family, granularity, form
    )
