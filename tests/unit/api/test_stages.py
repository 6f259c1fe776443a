"""The table of stages."""

import pytest

from quantcal_api.pod_resources import DEFAULT_REQUESTS
from quantcal_api.pods import Role
from quantcal_api.spec import Spec
from quantcal_api.stages import STAGES, Stage, stages_of
from tests.support.specs import MINIMAL_SPEC

FP8 = {"quantization": {"scheme": "fp8-static"}}


def test_every_stage_has_an_entry_and_every_role_has_requests():
    assert list(STAGES) == list(Stage)
    assert DEFAULT_REQUESTS.keys() == set(Role)


def test_no_two_stages_share_a_phase_or_a_cluster_s_name():
    phases = [each.phase for each in STAGES.values()]
    suffixes = [each.cluster_suffix for each in STAGES.values() if each.runs_model]

    assert len(set(phases)) == len(phases)
    assert len(set(suffixes)) == len(suffixes)
    assert all(1 <= len(suffix) <= 4 for suffix in suffixes)


@pytest.mark.parametrize(
    ("fields", "stages"),
    [
        ({}, "prepare calibrate merge"),
        (FP8, "prepare calibrate merge quantize verify"),
        (FP8 | {"verification": {"enabled": False}}, "prepare calibrate merge quantize"),
        (FP8 | {"calibration": {"from": "s3://old/calibration"}}, "prepare quantize verify"),
        ({"dataset": None, "quantization": {"scheme": "fp8-block"}}, "prepare quantize verify"),
    ],
)
def test_a_job_has_the_stages_that_its_spec_needs(fields, stages):
    assert stages_of(Spec.model_validate(MINIMAL_SPEC | fields)) == stages.split()
