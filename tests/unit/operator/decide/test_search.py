"""A search's rounds, which send a job back from verification to the quantize stage."""

import pytest

from tests.unit.operator.world import PLAN, World, fault

SEARCH = {"scheme": "w4a16", "search": {}}
NEXT_ROUND = fault("NextRound", code=4, message="round 2 tries a larger one")
REUSE = {"from": "s3://artifacts/old/calibration"}


def gpus_of(world, resource):
    (container,) = world.resources[resource]["spec"]["template"]["spec"]["containers"]
    return container["resources"].get("limits", {}).get("nvidia.com/gpu", 0)


@pytest.mark.parametrize("width", [1, 16], ids=["Job", "Ray"])
def test_each_round_quantizes_and_verifies_again_and_counts_as_no_fault(width):
    world = World(quantization=SEARCH, parallelism={"tensorParallel": width}, backoffLimit=0)
    world.advance_to("verify")
    for number in (2, 3):
        world.fail("verify", NEXT_ROUND)
        assert (world.standing, world.status["searchRound"]) == (
            ("Quantizing", "NextRound"),
            number,
        )
        assert (world.message, list(world.status["outputs"])) == (
            "round 2 tries a larger one",
            ["calibration"],
        )
        world.wait(2)
        world.finish("quantize")
        if width > 8:
            world.finish("vray")
        assert world.status["phase"] == "Verifying"
    world.finish("verify")

    assert (world.standing, world.status["searchRound"]) == (("Succeeded", "Succeeded"), 3)
    stages = [(each["name"], each["attempts"], each["faults"]) for each in world.status["stages"]]
    rounds = [(name, number, 0) for number in (1, 2, 3) for name in ("quantize", "verify")]
    assert stages[3:] == [("search", 1, 0), *rounds]
    assert world.resource_writes.count("create quantize") == 3
    assert "model" in world.status["outputs"]


def test_the_last_round_can_be_rejected():
    world = World(quantization=SEARCH).advance_to("verify")
    world.fail("verify", NEXT_ROUND)
    world.wait(2)
    world.finish("quantize")
    world.fail("verify", fault("KlTooHigh", code=3))

    assert (world.standing, world.status["searchRound"]) == (("Failed", "KlTooHigh"), 2)
    assert sorted(world.status["outputs"]) == ["calibration", "report"]


@pytest.mark.parametrize(
    ("spec", "tokens", "gpus"),
    [({}, 9000, 0), ({"calibration": REUSE}, 9000, 2), ({"calibration": REUSE}, 0, 0)],
)
def test_the_search_holds_gpus_only_if_it_must_load_the_source(monkeypatch, spec, tokens, gpus):
    monkeypatch.setitem(PLAN, "searchTokens", tokens)
    world = World(quantization=SEARCH, parallelism={"tensorParallel": 2}, **spec)
    world.advance_to("search")

    assert (world.status["phase"], gpus_of(world, "search")) == ("Searching", gpus)


def test_schemes_that_are_chosen_already_need_no_pod(monkeypatch):
    monkeypatch.setitem(PLAN, "searchRound", 2)
    world = World(quantization=SEARCH).advance_to("quantize")

    assert "search" not in world.resources
    assert (world.status["phase"], world.status["searchRound"]) == ("Quantizing", 2)


def test_the_code_of_a_task_needs_the_charts_consent():
    world = World(quantization=SEARCH, verification={"trustTaskCode": True})
    world.reconcile()

    assert world.standing == ("Failed", "Forbidden")
    assert "trustTaskCode" in world.message
