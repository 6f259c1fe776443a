"""An API server in memory with one CalibrationJob, for driving the real controller by hand.

The tests play every other part: the Job controller, the scheduler, the kubelet and KubeRay.
"""

import copy
import json
from datetime import UTC, datetime, timedelta

from quantcal_operator.controller import Controller
from quantcal_operator.kube import KubeError

MINIMAL_SPEC = {
    "model": {"uri": "s3://models/tiny"},
    "dataset": {"uri": "s3://data/rows.jsonl"},
    "output": {"uri": "s3://artifacts/tiny"},
}
PLAN = {
    "fingerprint": "f00d",
    "samples": 8,
    "tokens": 640,
    "units": 3,
    "modelBytes": 2**30,
    "calibrated": False,
}


def condition(kind, status="True", message=""):
    return {"type": kind, "status": status, "message": message}


def exited(code, outcome=None, reason="Error"):
    """The status of a pod whose container has ended."""
    terminated = {"exitCode": code, "reason": reason}
    if outcome is not None:
        terminated["message"] = json.dumps(outcome)
    return {
        "phase": "Failed" if code else "Succeeded",
        "containerStatuses": [{"name": "worker", "state": {"terminated": terminated}}],
    }


class World:
    def __init__(self, **spec):
        self.job = {
            "kind": "CalibrationJob",
            "metadata": {"namespace": "team", "name": "tiny", "uid": "uid-1", "generation": 1},
            "spec": MINIMAL_SPEC | spec,
        }
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.children = {}
        self.pods = []
        self.events = []
        self.writes = []
        self.errors = {}
        """What to raise on creating a kind, or on writing the "status"."""

    def run_pass(self):
        return Controller(self, "worker:1", lambda: self.now).run_pass("team", "tiny")

    @property
    def status(self):
        return self.job["status"]

    @property
    def standing(self):
        return self.status["phase"], self.status["conditions"][0]["reason"]

    @property
    def message(self):
        return self.status["conditions"][0]["message"]

    # The other parts. Each acts and lets the operator answer. A child goes by its name's last word.

    def edit(self, **spec):
        self.job["spec"] |= spec
        self.job["metadata"]["generation"] += 1
        return self.run_pass()

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)
        return self.run_pass()

    def add_pod(self, child, status):
        spec = self.children[child]["spec"]
        template = (spec["workerGroupSpecs"][0] if child == "ray" else spec)["template"]
        identity = {"name": f"{child}-{len(self.pods)}", "creationTimestamp": self.now.isoformat()}
        metadata = template["metadata"] | identity
        self.pods.append({"metadata": metadata, "spec": template["spec"], "status": status})
        self.run_pass()

    def set_status(self, child, *conditions, **fields):
        self.children[child]["status"] = {"conditions": list(conditions), **fields}
        self.run_pass()

    def finish(self, child):
        if child == "ray":
            ready = {"readyWorkerReplicas": 1, "desiredWorkerReplicas": 1}
            self.set_status(child, condition("RayClusterProvisioned"), **ready)
        else:
            self.add_pod(child, exited(0, {"plan": PLAN} if child == "prepare" else {}))
            self.set_status(child, condition("Complete"))

    def advance_to(self, target):
        """Finishes each child until `target` has just been created, or to the end."""
        self.run_pass()
        for child in ("prepare", "ray", "calibrate", "merge", "quantize"):
            if child == target or child not in self.children:
                break
            self.finish(child)
        return self

    # The interface of quantcal_operator.kube.Kube.

    def get(self, kind, namespace, name):
        return copy.deepcopy(self.job)

    def find(self, kind, namespace, label, value):
        children = [child for child in self.children.values() if child["kind"] == kind]
        found = self.pods if kind == "Pod" else children
        return [each for each in found if each["metadata"]["labels"][label] == value]

    def create(self, manifest):
        if error := self.errors.get(manifest["kind"]):
            raise error
        if manifest["kind"] == "Event":
            self.events.append((manifest["type"], manifest["reason"]))
            return
        child = manifest["metadata"]["name"].rpartition("-")[2]
        if child in self.children:
            raise KubeError(409, "already exists")
        self.children[child] = json.loads(json.dumps(manifest))
        self.writes.append(f"create {child}")

    def delete(self, kind, namespace, name):
        child = name.rpartition("-")[2]
        assert self.children.pop(child)["kind"] == kind
        self.writes.append(f"delete {child}")

    def replace_status(self, manifest):
        if error := self.errors.get("status"):
            raise error
        self.job["status"] = json.loads(json.dumps(manifest["status"]))
        self.writes.append("status")
