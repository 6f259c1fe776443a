"""quantcal on the test cluster, as a user meets it: through helm and kubectl."""

import contextlib
import json

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster.testbed.admission import ASSIGNS_USERS
from tests.support.checkout import ROOT

CHART = ROOT / "helm/quantcal"
HOME_NAMESPACE = "quantcal-system"


def helm_install(cluster, *options, check=True, verb="install"):
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    metadata = {"name": HOME_NAMESPACE, "labels": restricted | ASSIGNS_USERS}
    cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    images = []
    for part in ("operator", "worker"):
        repository, _, tag = cluster.image_from(ROOT / part / "Dockerfile").rpartition(":")
        images += [f"--set={part}.image.repository={repository},{part}.image.tag={tag}"]
    release = ["quantcal", CHART, f"--namespace={HOME_NAMESPACE}"]
    return cluster.helm(verb, *release, "--wait", *images, *options, check=check)


@contextlib.contextmanager
def installed(cluster, *options):
    try:
        yield helm_install(cluster, *options)
    finally:
        release = ["quantcal", f"--namespace={HOME_NAMESPACE}"]
        cluster.helm("uninstall", *release, "--wait", "--ignore-not-found")


def operator_pods(cluster):
    return cluster.items("pods", HOME_NAMESPACE, "app.kubernetes.io/name=quantcal")


@contextlib.contextmanager
def operator_stopped(cluster):
    def scale(replicas):
        target = ["deployment/quantcal-operator", f"--namespace={HOME_NAMESPACE}"]
        cluster.kubectl("scale", *target, f"--replicas={replicas}")

    scale(0)
    try:
        cluster.wait_until(lambda: not operator_pods(cluster), "the operator to stop")
        yield
    finally:
        scale(1)
        cluster.wait_until(lambda: operator_pods(cluster), "the operator to start")


def operator_metrics(cluster):
    (pod,) = operator_pods(cluster)
    path = f"/api/v1/namespaces/{HOME_NAMESPACE}/pods/{pod['metadata']['name']}:9090/proxy/metrics"
    families = text_string_to_metric_families(cluster.kubectl("get", f"--raw={path}").stdout)
    return [sample for family in families for sample in family.samples]


def document(name, spec):
    kind = {"apiVersion": "quantcal.dev/v1alpha1", "kind": "CalibrationJob"}
    return kind | {"metadata": {"name": name}, "spec": spec}


def job_chart(folder, name, spec):
    """Writes a chart that holds one CalibrationJob."""
    (folder / "templates").mkdir(parents=True)
    (folder / "Chart.yaml").write_text("apiVersion: v2\nname: one-job\nversion: 1.0.0\n")
    (folder / "templates/job.yaml").write_text(yaml.safe_dump(document(name, spec)))
    return folder


def gpus_of(pod):
    (worker,) = (each for each in pod["spec"]["containers"] if each["name"] == "worker")
    return int(worker["resources"].get("limits", {}).get("nvidia.com/gpu", 0))


def exit_codes(pod):
    """Of the containers that have ended, by name."""
    states = {each["name"]: each["state"] for each in pod["status"].get("containerStatuses", [])}
    return {n: each["terminated"]["exitCode"] for n, each in states.items() if "terminated" in each}


class Job:
    """A CalibrationJob. Given a spec, it is applied on construction."""

    def __init__(self, cluster, namespace, name, spec=None):
        self.cluster, self.namespace, self.name = cluster, namespace, name
        if spec:
            cluster.apply(document(name, spec), namespace)

    def kubectl(self, verb, *args, **options):
        target = [f"calibrationjob/{self.name}", f"--namespace={self.namespace}"]
        return self.cluster.kubectl(verb, *target, *args, **options)

    def edit(self, check=True, **spec):
        patch = json.dumps({"spec": spec})
        return self.kubectl("patch", "--type=merge", f"--patch={patch}", check=check)

    def status(self):
        return self.cluster.get("calibrationjob", self.name, self.namespace)["status"]

    def stage(self, name):
        return next((each for each in self.status().get("stages", []) if each["name"] == name), {})

    def gpu_pods(self, role="calibrate"):
        """Ray's workers that have a node and are not on their way out."""
        placed = (pod for pod in self.children("pods", role) if "nodeName" in pod["spec"])
        return [pod for pod in placed if "deletionTimestamp" not in pod["metadata"]]

    def wait_until_gpus_are_free(self, role="calibrate"):
        self.cluster.wait_until(lambda: not self.gpu_pods(role), "the GPU pods to go", timeout=30)

    def running_pod(self, role):
        def find():
            pods = (p for p in self.children("pods", role) if p["status"]["phase"] == "Running")
            return next((p for p in pods if "deletionTimestamp" not in p["metadata"]), None)

        return self.cluster.wait_until(find, f"a {role} pod to run", timeout=300)

    def children(self, kinds, role=None):
        """`kinds` are separated by commas."""
        selector = f"quantcal.dev/job={self.name}" + (f",quantcal.dev/role={role}" if role else "")
        lists = (self.cluster.items(kind, self.namespace, selector) for kind in kinds.split(","))
        return [child for children in lists for child in children]

    def events(self):
        """Their reasons, in the order in which they were written."""

        def written():
            job = self.cluster.get("calibrationjob", self.name, self.namespace)
            events = self.cluster.items("events", self.namespace)
            events.sort(key=lambda event: int(event["metadata"]["resourceVersion"]))
            uid, status = job["metadata"]["uid"], job["status"]
            reasons = [
                each["reason"] for each in events if each["involvedObject"].get("uid") == uid
            ]
            # The event of a job's end follows its status by a moment.
            has_ended = status["phase"] in ("Succeeded", "Failed")
            is_late = has_ended and status["conditions"][0]["reason"] not in reasons
            return None if is_late else reasons

        return self.cluster.wait_until(written, f"the events of {self.name}")

    def wait_for(self, phase, reason=None, timeout=180):
        """Returns the Ready condition once the job stands there. Gives up if it ends elsewhere."""

        def arrived():
            job = self.cluster.get("calibrationjob", self.name, self.namespace)
            status = job["status"]
            ready = next(iter(status.get("conditions", [])), {})
            if status["phase"] == phase and reason in (None, ready.get("reason")):
                return ready
            current = status["observedGeneration"] == job["metadata"]["generation"]
            assert not (current and status["phase"] in ("Succeeded", "Failed")), status
            return None

        return self.cluster.wait_until(arrived, f"{self.name} to be {phase}", timeout=timeout)


@contextlib.contextmanager
def explained(cluster, namespace):
    """Adds the namespace's state to an error, for a job that runs outside any one test."""
    try:
        yield
    except Exception as error:
        error.add_note(cluster.dump(namespace))
        raise
