"""Outcomes from a worker image that is newer than the operator."""

import pytest

from tests.unit.operator.world import ACCURACY, FP8, PLAN, World, condition, exited

NEWS = {"novelty": {"depth": [1]}}


def test_unknown_fields_do_not_lose_the_plan():
    world = World().advance_to("prepare")
    world.make_pod("prepare", exited(0, {"plan": PLAN | NEWS} | NEWS))
    world.set_status("prepare", condition("Complete"))

    assert (world.status["phase"], world.status["plan"]) == ("Provisioning", PLAN)


@pytest.mark.parametrize(
    ("code", "revivable", "has_report"), [(1, True, False), (2, True, False), (3, False, True)]
)
def test_an_unknown_cause_is_shown_and_judged_by_its_exit_code(code, revivable, has_report):
    world = World(quantization=FP8, backoffLimit=0).advance_to("verify")
    failure = {"cause": "Unheard", "message": "in the worker's words"}
    world.fail("verify", exited(code, {"failure": failure | NEWS, "accuracy": ACCURACY | NEWS}))

    assert (world.standing, world.message) == (("Failed", "Unheard"), failure["message"])
    assert world.status["accuracy"] == ACCURACY
    assert ("report" in world.status["outputs"]) == has_report
    world.edit(pods={"annotations": {"again": "yes"}})
    assert (world.status["phase"] == "Verifying") == revivable
