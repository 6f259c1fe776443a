"""An API server in memory with one CalibrationJob, for driving the real reconciler by hand.

The tests play every other part: the Job controller, the scheduler, the kubelet and KubeRay.
"""

import itertools
import json
from datetime import UTC, datetime, timedelta

from prometheus_client import CollectorRegistry

from quantcal_operator.controller.client import ApiError
from quantcal_operator.controller.metrics import Metrics
from quantcal_operator.controller.observe import Observer
from quantcal_operator.controller.reconciler import Reconciler
from quantcal_operator.decide.installation import Installation
from tests.support.specs import MINIMAL_SPEC

PLAN = {
    "fingerprint": "f00d",
    "samples": 8,
    "tokens": 640,
    "units": 3,
    "skippedRows": 2,
    "modelBytes": 2**30,
    "calibrated": False,
    "checkpointBytes": 2**29,
    "searchTokens": 0,
    "searchRound": 0,
    "measured": False,
    "replaces": False,
}
FP8 = {"scheme": "fp8-static"}
ACCURACY = {"kl": 0.02, "perplexity": 10.1, "basePerplexity": 10.0, "top1Agreement": 0.97}
OUTCOMES = {"prepare": {"plan": PLAN}, "verify": {"accuracy": ACCURACY}}
CLUSTERS = ("ray", "sray", "vray")
"""The short names of the RayClusters of calibration, the search and verification."""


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


def fault(cause, code=1, message="in the worker's words"):
    return exited(code, {"failure": {"cause": cause, "message": message}})


RUNNING = {"phase": "Running", "podIP": "10.0.0.1", "conditions": [condition("Ready")]}


def short_name(name):
    """`tiny-1234abcd-merge-2` is `merge`."""
    return name.split("-")[2]


def through_json(value):
    return json.loads(json.dumps(value))


class World:
    def __init__(self, **spec):
        self.job = {
            "kind": "CalibrationJob",
            "metadata": {"namespace": "team", "name": "tiny", "uid": "uid-1", "generation": 1},
            # The API server fills in `pods`.
            "spec": {"pods": {}} | MINIMAL_SPEC | spec,
        }
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.installation = Installation("worker:1", "quantcal-system")
        self.registry = CollectorRegistry()
        self.metrics = Metrics(self.registry)
        self.objects = {}
        """Jobs and RayClusters, by name."""
        self.policies = {}
        self.pods = []
        self.events = []
        self.writes = []
        self.patches = []
        self.warnings = {}
        """The messages of warning events, by their object's name."""
        self.progress = None
        """What the driver answers."""
        self.asked = 0
        """How often it was asked."""
        self.errors = {}
        """What to raise on creating a kind, on writing the "status", a "patch" or a "delete"."""
        self._pods_made = 0
        self._uids = itertools.count()

    @property
    def reconciler(self):
        observer = Observer(self, self._ask_driver)
        return Reconciler(self, observer, self.installation, self.metrics, lambda: self.now)

    def reconcile(self):
        reconciler, written = self.reconciler, len(self.writes)
        due = reconciler.reconcile("team", "tiny")
        # The write of the status triggers the reconcile that gives a new policy its cluster.
        if self.writes[written:][:2] == ["create policy", "status"]:
            return reconciler.reconcile("team", "tiny")
        return due

    def _ask_driver(self, address):
        self.asked += 1
        return self.progress

    @property
    def status(self):
        return self.job["status"]

    @property
    def standing(self):
        return self.status["phase"], self.status["conditions"][0]["reason"]

    @property
    def message(self):
        return self.status["conditions"][0]["message"]

    @property
    def resources(self):
        """The latest Job or RayCluster of each short name."""
        return {short_name(name): each for name, each in self.objects.items()}

    @property
    def resource_writes(self):
        return [write for write in self.writes if write != "status"]

    def stage(self, name):
        return next(stage for stage in self.status["stages"] if stage["name"] == name)

    def attempts_and_faults(self, stage):
        return self.stage(stage)["attempts"], self.stage(stage)["faults"]

    def pods_of(self, role):
        return [pod for pod in self.pods if pod["metadata"]["labels"]["quantcal.dev/role"] == role]

    def make_pod(self, resource, status):
        """The pod of "head" is the RayCluster's head, and that of a cluster a worker."""
        if resource == "head":
            owner = next(self.resources[name] for name in CLUSTERS if name in self.resources)
            group = owner["spec"]["headGroupSpec"]
        else:
            owner = self.resources[resource]
            (group,) = owner["spec"].get("workerGroupSpecs", [owner["spec"]])
        template = through_json(group["template"])
        self._pods_made += 1
        metadata = template["metadata"] | {
            "name": f"{resource}-{self._pods_made}",
            "creationTimestamp": self.now.isoformat(),
            "ownerReferences": [{"kind": owner["kind"], "uid": owner["metadata"]["uid"]}],
        }
        placement = {} if status["phase"] == "Pending" else {"nodeName": "node1"}
        pod = {"metadata": metadata, "spec": template["spec"] | placement, "status": status}
        self.pods.append(pod)
        return pod

    def sweep(self):
        """Removes whatever has no owner left, as Kubernetes' garbage collector does."""

        def is_owned(resource):
            everything = (self.job, *self.objects.values(), *self.policies.values())
            uids = {each["metadata"]["uid"] for each in everything}
            return any(owner["uid"] in uids for owner in resource["metadata"]["ownerReferences"])

        self.policies = {name: each for name, each in self.policies.items() if is_owned(each)}
        self.objects = {name: each for name, each in self.objects.items() if is_owned(each)}
        self.pods[:] = filter(is_owned, self.pods)

    def expire(self):
        """Removes the Jobs that have ended and have a time to live, and what they own."""
        for name, resource in list(self.objects.items()):
            if "ttlSecondsAfterFinished" in resource["spec"] and "status" in resource:
                del self.objects[name]
        self.sweep()

    # The other parts. Each acts and lets the operator answer.

    def edit(self, **spec):
        self.job["spec"] = {k: v for k, v in (self.job["spec"] | spec).items() if v is not None}
        self.job["metadata"]["generation"] += 1
        return self.reconcile()

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)
        return self.reconcile()

    def add_pod(self, resource, status):
        pod = self.make_pod(resource, status)
        self.reconcile()
        return pod

    def set_status(self, resource, *conditions):
        self.resources[resource]["status"] = {"conditions": list(conditions)}
        self.reconcile()

    def collect_garbage(self):
        self.sweep()
        self.reconcile()

    def finish(self, resource):
        if resource in CLUSTERS:
            self.make_pod("head", RUNNING)
            (group,) = self.resources[resource]["spec"]["workerGroupSpecs"]
            for _ in range(group["replicas"] * group["numOfHosts"]):
                self.make_pod(resource, RUNNING)
            self.set_status(resource, condition("RayClusterProvisioned"))
        else:
            self.add_pod(resource, exited(0, OUTCOMES.get(resource, {})))
            self.set_status(resource, condition("Complete"))
        self.collect_garbage()

    def fail(self, resource, *pods):
        for status in pods:
            self.make_pod(resource, status)
        self.set_status(resource, condition("FailureTarget", message="reached the backoff limit"))
        self.collect_garbage()

    def advance_to(self, target):
        """Finishes each resource until `target` has just been created, or to the end."""
        self.reconcile()
        early = ("prepare", "ray", "calibrate", "merge", "sray", "search")
        for resource in (*early, "quantize", "vray", "verify"):
            if resource == target:
                break
            if resource in self.resources:
                self.finish(resource)
        return self

    # The interface of quantcal_operator.controller.client.Kube.

    def get(self, kind, namespace, name):
        return through_json(self.job)

    def find(self, kind, namespace, label, value):
        resources = (*self.objects.values(), *self.policies.values())
        found = self.pods if kind == "Pod" else [each for each in resources if each["kind"] == kind]
        return [each for each in found if each["metadata"]["labels"][label] == value]

    def warnings_about(self, namespace, name):
        def reason(text):
            return "FailedCreate" if text.startswith("Error creating") else "Failed"

        return [{"reason": reason(text), "message": text} for text in self.warnings.get(name, [])]

    def create(self, manifest):
        kind = manifest["kind"]
        if error := self.errors.get(kind):
            raise error
        if kind == "Event":
            self.events.append((manifest["type"], manifest["reason"]))
            return
        name = manifest["metadata"]["name"]
        store = self.policies if kind == "NetworkPolicy" else self.objects
        if name in store:
            raise ApiError(409, "already exists")
        store[name] = through_json(manifest)
        filled_in = {
            "creationTimestamp": self.now.isoformat(),
            "uid": f"resource-{next(self._uids)}",
        }
        store[name]["metadata"] |= filled_in
        self.writes.append(f"create {'policy' if kind == 'NetworkPolicy' else short_name(name)}")

    def patch(self, kind, namespace, name, patch):
        if error := self.errors.get("patch"):
            raise error
        target = self._pod(name) if kind == "Pod" else self.policies[name]
        for part, fields in through_json(patch).items():
            target[part] |= fields
        self.patches.append(name)

    def _pod(self, name):
        return next(pod for pod in self.pods if pod["metadata"]["name"] == name)

    def delete(self, kind, namespace, name):
        if error := self.errors.get("delete"):
            raise error
        if kind == "Pod":
            self.pods.remove(self._pod(name))
            return
        assert self.objects.pop(name)["kind"] == kind
        self.writes.append(f"delete {short_name(name)}")

    def replace_status(self, manifest):
        if error := self.errors.get("status"):
            raise error
        self.job["status"] = through_json(manifest["status"])
        self.writes.append("status")
