import os
import signal
from functools import cache, partial
from unittest import mock

import pytest
from typer.testing import CliRunner

from quantcal_worker.cli.commands import app
from quantcal_worker.engine.trial import Trial
from quantcal_worker.planning import trials
from tests.support.injected import Engines
from tests.support.jobs import LENGTHS, write_job
from tests.support.models import write_tiny_model
from tests.support.modern import write_modern_model
from tests.support.rows import write_token_rows


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTCAL_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def _own_environment():
    """Planning a job on a CPU hides the GPUs, and a later test may pretend to have one."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _no_trials(monkeypatch):
    """A trial of an untested class imports vLLM, so the engine tier runs those."""
    monkeypatch.setattr(trials, "run_trial", lambda *_: Trial())


@pytest.fixture
def model(tmp_path):
    return write_tiny_model(tmp_path / "source", "qwen3")


@pytest.fixture
def rows(tmp_path):
    return write_token_rows(tmp_path / "rows.jsonl", LENGTHS)


@pytest.fixture
def job(tmp_path, model, rows):
    """Writes the job file, with any sections changed. The output stays the same."""
    return partial(write_job, tmp_path, model, rows)


@pytest.fixture
def engines(monkeypatch):
    return Engines(monkeypatch)


@pytest.fixture
def quantcal():
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="session")
def modern_model(tmp_path_factory):
    """Returns a family's tiny source, which is written once. Tests must not change it."""
    return cache(lambda family: write_modern_model(tmp_path_factory.mktemp(family), family))
