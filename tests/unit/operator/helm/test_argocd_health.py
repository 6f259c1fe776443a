"""The chart's health script, in Argo CD's version of Lua, on what the controller really writes."""

import pytest
from lupa.lua51 import LuaRuntime

from quantcal_api.stages import Phase
from tests.support.checkout import ROOT
from tests.unit.operator.world import World

SCRIPT = ROOT / "helm/quantcal/files/argocd-health.lua"
WAITING = ("Progressing", "Waiting for the quantcal operator")
RUNNING = {
    Phase.PREPARING: "prepare",
    Phase.PROVISIONING: "ray",
    Phase.CALIBRATING: "calibrate",
    Phase.MERGING: "merge",
    Phase.SEARCHING: "search",
    Phase.QUANTIZING: "quantize",
    Phase.VERIFYING: "verify",
}
AT_REST = {Phase.SUSPENDED: "Suspended", Phase.SUCCEEDED: "Healthy", Phase.FAILED: "Degraded"}


def health(job):
    lua = LuaRuntime()
    script = lua.globals().loadstring(SCRIPT.read_text())
    lua.globals().setfenv(script, lua.table_from({"obj": job}, recursive=True))
    # Strings reach the string library through their metatable, whatever the environment holds.
    lua.execute('debug.setmetatable("", nil)')
    answer = script()
    return answer.status, answer.message


def job_in(phase):
    world = World(quantization={"scheme": "fp8-static", "search": {}})
    world.advance_to(None if phase == Phase.SUCCEEDED else RUNNING.get(phase, "calibrate"))
    if phase == Phase.SUSPENDED:
        world.edit(suspend=True)
    elif phase == Phase.FAILED:
        world.edit(activeDeadlineSeconds=1)
        world.wait(5)
    assert world.job["status"]["phase"] == phase
    return world.job


def ready_message(job):
    return next(each["message"] for each in job["status"]["conditions"] if each["type"] == "Ready")


@pytest.mark.parametrize("phase", [phase for phase in Phase if phase != Phase.PENDING])
def test_each_phase_has_its_health_and_the_ready_message(phase):
    job = job_in(phase)
    job["status"].pop("progress", None)

    expected = "Progressing" if phase in RUNNING else AT_REST[phase]
    assert health(job) == (expected, ready_message(job))


@pytest.mark.parametrize(
    "fields",
    [{}, {"status": {}}, {"status": {"observedGeneration": -1, "phase": "Pending"}}],
    ids=["no status", "empty status", "the CRD's default"],
)
def test_a_job_that_the_operator_has_not_seen_is_progressing(fields):
    assert health({"metadata": {"generation": 1}} | fields) == WAITING


def test_a_pending_job_with_no_conditions_is_progressing():
    job = {"metadata": {"generation": 1}, "status": {"observedGeneration": 1, "phase": "Pending"}}

    assert health(job) == ("Progressing", "Pending")


@pytest.mark.parametrize("phase", AT_REST)
def test_a_status_from_before_an_edit_is_not_believed(phase):
    job = job_in(phase)
    job["metadata"]["generation"] += 1

    assert health(job) == WAITING


@pytest.mark.parametrize(
    ("phase", "suffix"), [(Phase.CALIBRATING, " (samples: 3/8)"), (Phase.MERGING, "")]
)
def test_progress_is_shown_only_while_calibrating(phase, suffix):
    job = job_in(phase)
    job["status"]["progress"] = {"summary": "3/8"}

    assert health(job) == ("Progressing", ready_message(job) + suffix)
