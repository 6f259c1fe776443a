"""A plan that refines on a GPU sends the quantize pods to calibration's nodes."""

import pytest

from tests.unit.operator.world import FP8, OUTCOMES, PLAN, World

GPU = "nvidia.com/gpu"
CALIBRATE = {
    "nodeSelector": {"pool": "h100"},
    "tolerations": [{"key": GPU, "operator": "Exists"}],
    "labels": {"kueue.x-k8s.io/queue-name": "gpus"},
    "resources": {"limits": {"memory": "900Gi"}},
}


@pytest.fixture
def quantize_job(monkeypatch):
    def create(refines_on, **pods):
        monkeypatch.setitem(OUTCOMES, "prepare", {"plan": PLAN | {"refinesOn": refines_on}})
        world = World(quantization=FP8, pods={"calibrate": CALIBRATE} | pods)
        job = world.advance_to("quantize").resources["quantize"]
        return job["metadata"]["labels"], job["spec"]["template"]["spec"]

    return create


def test_they_take_one_gpu_and_calibrations_place_but_not_its_resources(quantize_job):
    labels, pod = quantize_job("cuda")
    assert pod["containers"][0]["resources"]["limits"] == {GPU: 1}
    assert (pod["nodeSelector"], pod["tolerations"][0]["key"]) == ({"pool": "h100"}, GPU)
    assert labels["kueue.x-k8s.io/queue-name"] == "gpus"


def test_their_own_settings_win(quantize_job):
    own = {"nodeSelector": {"pool": "l40s"}, "resources": {"limits": {GPU: 2}}}
    _, pod = quantize_job("cuda", quantize=own)
    assert (pod["nodeSelector"], pod["containers"][0]["resources"]["limits"]) == (
        {"pool": "l40s"},
        {GPU: 2},
    )


@pytest.mark.parametrize(
    "own",
    [{"nodeSelector": {"pool": "cpu"}}, *({"resources": {"limits": {GPU: n}}} for n in (0, "0"))],
)
def test_prepare_is_told_if_they_are_kept_off_gpus(quantize_job, own):
    def variables(**pods):
        job = World(quantization=FP8, pods=pods).advance_to("prepare").resources["prepare"]
        return {each["name"] for each in job["spec"]["template"]["spec"]["containers"][0]["env"]}

    assert variables(quantize=own) - variables() == {"QUANTCAL_NO_QUANTIZE_GPU"}
    # If that was edited after the plan, the stage fails with a reason, and is not left pending.
    _, pod = quantize_job("cuda", quantize=own)
    assert not int(pod["containers"][0]["resources"]["limits"].get(GPU, 0))


@pytest.mark.parametrize("refines_on", ["cpu", None])
def test_otherwise_they_hold_no_gpu(quantize_job, refines_on):
    labels, pod = quantize_job(refines_on)
    assert not pod["containers"][0]["resources"]["limits"]
    assert "nodeSelector" not in pod
    assert "kueue.x-k8s.io/queue-name" not in labels
