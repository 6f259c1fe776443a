"""What someone would look at first after a cluster test has failed."""

from . import client, daemons, kuberay

LOG_LINES = 60


def dump(namespace):
    """A namespace's workloads, events and logs, as text."""

    def show(*args):
        done = client.kubectl(f"--namespace={namespace}", *args, check=False)
        return f"$ kubectl {' '.join(args)}\n{done.stdout}{done.stderr}"

    sections = [
        show("get", "pods,jobs,services", "--output=wide"),
        show("get", "rayclusters"),
        show("get", "calibrationjobs", "--output=yaml"),
        show("events"),
    ]
    for pod in client.items("pods", namespace):
        for container in _containers(pod["status"]):
            logs = ["logs", pod["metadata"]["name"], container["name"], f"--tail={LOG_LINES}"]
            sections.append(show(*logs))
            if container["restartCount"]:
                sections.append(show(*logs, "--previous"))
    sections.append(f"KubeRay's log\n{daemons.log_tail(kuberay.NAME, lines=5)}")
    return "\n".join(sections)


def _containers(status):
    return status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
