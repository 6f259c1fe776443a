"""quantcal on the test cluster, as a user meets it: through helm and kubectl."""

import contextlib
import json
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/quantcal"
HOME_NAMESPACE = "quantcal-system"


def helm_install(cluster, *options, check=True):
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    metadata = {"name": HOME_NAMESPACE, "labels": restricted}
    cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    images = []
    for part in ("operator", "worker"):
        repository, _, tag = cluster.image_from(ROOT / part / "Dockerfile").rpartition(":")
        images += [f"--set={part}.image.repository={repository},{part}.image.tag={tag}"]
    release = ["quantcal", CHART, f"--namespace={HOME_NAMESPACE}"]
    return cluster.helm("install", *release, "--wait", *images, *options, check=check)


@contextlib.contextmanager
def installed(cluster, *options):
    try:
        yield helm_install(cluster, *options)
    finally:
        release = ["quantcal", f"--namespace={HOME_NAMESPACE}"]
        cluster.helm("uninstall", *release, "--wait", "--ignore-not-found")


def document(name, spec):
    kind = {"apiVersion": "quantcal.dev/v1alpha1", "kind": "CalibrationJob"}
    return kind | {"metadata": {"name": name}, "spec": spec}


class Job:
    """A CalibrationJob, applied on construction."""

    def __init__(self, cluster, namespace, name, spec):
        self.cluster, self.namespace, self.name = cluster, namespace, name
        cluster.apply(document(name, spec), namespace)

    def kubectl(self, verb, *args, **options):
        target = [f"calibrationjob/{self.name}", f"--namespace={self.namespace}"]
        return self.cluster.kubectl(verb, *target, *args, **options)

    def edit(self, check=True, **spec):
        patch = json.dumps({"spec": spec})
        return self.kubectl("patch", "--type=merge", f"--patch={patch}", check=check)

    def status(self):
        return self.cluster.get("calibrationjob", self.name, self.namespace)["status"]

    def children(self, kind, role=None):
        selector = f"quantcal.dev/job={self.name}" + (f",quantcal.dev/role={role}" if role else "")
        return self.cluster.items(kind, self.namespace, selector)

    def events(self):
        """Their reasons, in the order in which they were written."""
        events = self.cluster.items("events", self.namespace)
        events.sort(key=lambda event: int(event["metadata"]["resourceVersion"]))
        return [each["reason"] for each in events if each["involvedObject"]["name"] == self.name]

    def wait_for(self, phase, reason=None, timeout=180):
        """Returns the Ready condition once the job stands there. Gives up if it ends elsewhere."""

        def arrived():
            status = self.status()
            ready = next(iter(status.get("conditions", [])), {})
            if status["phase"] == phase and reason in (None, ready.get("reason")):
                return ready
            assert status["phase"] not in ("Succeeded", "Failed"), status
            return None

        return self.cluster.wait_until(arrived, f"{self.name} to be {phase}", timeout=timeout)
