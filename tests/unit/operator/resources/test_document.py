"""The job file that the operator gives to each stage's pod."""

import json

import pytest
import yaml

from quantcal_api.job import CalibrationJob
from quantcal_api.spec import Spec
from tests.support.checkout import ROOT
from tests.unit.operator.world import FP8, World

STORED_JOBS = ROOT / "tests/unit/released/format-1/stored-jobs.yaml"


def document_of(world):
    world.reconcile()
    metadata = world.resources["prepare"]["spec"]["template"]["metadata"]
    return json.loads(metadata["annotations"]["quantcal.dev/document"])


def leaves(mapping, path=()):
    for name, value in mapping.items():
        if isinstance(value, dict):
            yield from leaves(value, (*path, name))
        else:
            yield (*path, name), value


def test_an_older_worker_is_given_no_field_that_the_api_server_has_filled_in_since():
    stored = next(yaml.safe_load_all(STORED_JOBS.read_text()))["spec"]
    filled_in = {
        "verification": stored["verification"] | {"allowEmulation": False},
        "output": stored["output"] | {"keepWork": False},
        "parallelism": stored["parallelism"] | {"expertParallel": False},
    }

    given = dict(leaves(document_of(World(**stored | filled_in))["spec"]))

    assert given.items() <= dict(leaves(stored)).items()
    assert given["verification", "maxPerplexityIncrease"] == 0.5


@pytest.mark.parametrize("point", ["verify", None])
def test_a_job_whose_old_default_limit_is_removed_runs_nothing_again(point):
    world = World(quantization=FP8, verification={"maxPerplexityIncrease": 0.5}).advance_to(point)
    before = (world.standing, world.status["stages"], world.resource_writes)

    world.edit(verification={})

    assert (world.standing, world.status["stages"], world.resource_writes) == before


@pytest.mark.parametrize(
    "sections",
    [
        {"quantization": FP8 | {"kvCache": {}}, "verification": {"serving": {}, "maxKl": 0}},
        {"calibration": {"kvCache": {"search": {}}}, "engine": {"args": {"block_size": None}}},
        {"verification": {"allowEmulation": True, "enabled": False}},
    ],
)
def test_the_worker_reads_the_spec_that_was_applied_and_plans_for_a_gpu(sections):
    world = World(**sections)
    on_gpus = {"engine": sections.get("engine", {}) | {"device": "cuda"}}

    read = CalibrationJob.model_validate(document_of(world)).spec

    assert read == Spec.model_validate(world.job["spec"] | on_gpus)
