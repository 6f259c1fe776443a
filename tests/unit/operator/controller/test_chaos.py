"""Seeded runs in which pods are lost, reconciles are dropped or repeated, or the operator dies."""

import random
from contextlib import suppress
from datetime import timedelta

import pytest

from quantcal_operator.controller.client import ApiError
from tests.unit.operator.world import (
    FP8,
    PLAN,
    RUNNING,
    World,
    condition,
    exited,
    fault,
    short_name,
)

STAGE_OF = {"ray": "calibrate", "vray": "verify"}


class Chaos(World):
    """The other parts act one at a time, in any order, whether or not the operator is looking."""

    def __init__(self, seed):
        """With an odd seed, little comes before a verification that spans hosts."""
        self.ray_stage = "verify" if seed % 2 else "calibrate"
        spanning = {
            "calibration": {"from": "s3://artifacts/old/calibration"},
            "parallelism": {"tensorParallel": 2, "gpusPerNode": 1},
        }
        extra = spanning if seed % 2 else {}
        super().__init__(quantization=FP8, backoffLimit=2, **extra)
        self.random = random.Random(seed)
        self.faults = 0

    def recorded_as_finished(self):
        stages = self.job.get("status", {}).get("stages", [])
        return {stage["name"] for stage in stages if "completionTime" in stage}

    def clusters(self):
        return [each for each in self.objects.values() if each["kind"] == "RayCluster"]

    def active_jobs(self):
        jobs = (each for each in self.objects.values() if each["kind"] == "Job")
        return [job for job in jobs if "status" not in job]

    def create(self, manifest):
        name = manifest["metadata"].get("name")
        if manifest["kind"] == "RayCluster" and name not in self.objects:
            assert not self.clusters(), "two clusters at once"
            assert not self.pods_of(self.ray_stage), "the last cluster's GPUs are still held"
            assert STAGE_OF[short_name(name)] == self.ray_stage, "a cluster that no one needs"
            assert self.ray_stage not in self.recorded_as_finished(), "a cluster after its stage"
        if manifest["kind"] == "Job":
            assert short_name(name) not in self.recorded_as_finished(), "a finished stage reruns"
            assert short_name(name) == self.ray_stage or not self.clusters(), "GPUs held idle"
            if short_name(name) == "verify":
                assert not self.pods_of("calibrate"), "calibration's GPUs are still held"
        super().create(manifest)

    # What goes well.

    def tick(self):
        self.now += timedelta(seconds=self.random.choice([1, 5, 60]))

    def collect(self):
        self.random.choice([self.sweep, self.expire])()

    def provision(self):
        for cluster in self.clusters():
            cluster["spec"]["suspend"] = False
            cluster["status"] = {"conditions": [condition("RayClusterProvisioned")]}
            self.now += timedelta(seconds=1)
            if not self.pods_of("head"):
                self.make_pod("head", RUNNING)
            (group,) = cluster["spec"]["workerGroupSpecs"]
            for _ in range(group["numOfHosts"] - len(self.pods_of(self.ray_stage))):
                self.make_pod(short_name(cluster["metadata"]["name"]), RUNNING)

    def complete(self):
        self._end_jobs(exited(0, {"plan": PLAN}), "Complete")

    # What goes wrong.

    def fault(self):
        self.faults += len(self.active_jobs())
        self._end_jobs(fault("WorkerFault"), "FailureTarget")

    def lose_pod(self):
        if self.pods:
            self.pods.pop(self.random.randrange(len(self.pods)))

    def lose_resource(self):
        if self.objects:
            self.objects.pop(self.random.choice(list(self.objects)))

    def requeue(self):
        for cluster in self.clusters():
            cluster["spec"]["suspend"] = True

    def toggle_suspend(self):
        self.job["spec"]["suspend"] = not self.job["spec"].get("suspend")

    def change_pods(self):
        self.job["spec"]["pods"] = {"nodeSelector": {"pool": str(self.random.random())}}

    def crash(self):
        step = self.random.choice(
            ["status", "patch", "delete", "Job", "RayCluster", "NetworkPolicy"]
        )
        self.errors[step] = ApiError(
            self.random.choice([500, 409]) if step == "status" else 500, ""
        )
        with suppress(ApiError):
            self.reconcile()
        self.errors.clear()

    def checked_reconcile(self):
        self.reconcile()
        at_rest = self.status["phase"] in ("Succeeded", "Failed", "Suspended")
        assert not (self.clusters() and (at_rest or self.ray_stage in self.recorded_as_finished()))
        assert not (self.active_jobs() and at_rest)
        assert len(self.active_jobs()) <= 1
        assert ("model" in self.status.get("outputs", {})) == (
            "verify" in self.recorded_as_finished()
        )
        assert self.status.get("failure", {}).get("cause") in (None, "WorkerFault", "PodFailed")
        assert sum(stage["faults"] for stage in self.status.get("stages", [])) <= self.faults

    def _end_jobs(self, pod_status, kind):
        for job in self.active_jobs():
            resource = short_name(job["metadata"]["name"])
            if self.resources[resource] is job:
                self.make_pod(resource, pod_status)
                job["status"] = {"conditions": [condition(kind)]}


@pytest.mark.parametrize("first_seed", [0, 1], ids=["calibrate on Ray", "verify on Ray"])
def test_never_two_clusters_and_none_after_its_stage_and_the_job_can_still_succeed(first_seed):
    retried = 0
    for seed in range(first_seed, 100, 2):
        world = Chaos(seed)
        good = [world.checked_reconcile, world.tick, world.collect, world.provision, world.complete]
        bad = [world.fault, world.lose_pod, world.lose_resource, world.requeue]
        bad += [world.toggle_suspend, world.change_pods]
        actions = [*good, world.crash, *bad]
        for action in world.random.choices(actions, [10, 4, 4, 4, 3, 8, *[1] * len(bad)], k=100):
            action()

        world.job["spec"] |= {"suspend": False, "backoffLimit": 100}
        for action in good * 15:
            action()
            if world.status["phase"] == "Succeeded":
                break

        assert world.status["phase"] == "Succeeded", (seed, world.status)
        retried += world.stage(world.ray_stage)["attempts"] > 1
    assert retried >= 10, "the runs are too calm to prove anything"
