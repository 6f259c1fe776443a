from functools import cache

import pytest

from tests.support import reference
from tests.support.jobs import LENGTHS, SEARCH, run_here, write_job
from tests.support.models import write_tiny_model
from tests.support.rows import token_rows, write_token_rows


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
    """The output of an undisturbed run at DP=1 and TP=1, made once."""
    finished = cache(lambda *settings: run_here(job(*settings)))
    return lambda family, granularity="per-tensor", form="compressed-tensors": finished(
        family, granularity, form
    )
