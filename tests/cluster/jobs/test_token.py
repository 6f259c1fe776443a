"""Only a pod that has the job's token can join its Ray cluster.

No other job runs beside this one, because Ray gives a new node only 30 seconds to start.
"""

from tests.cluster.jobs.inputs import PODS


def test_a_pod_without_the_token_cannot_join_the_ray_cluster(cluster, namespace, submit):
    # No worker can be placed, so the head stays idle.
    job = submit("guarded", pods=PODS | {"calibrate": {"nodeSelector": {"pool": "none"}}})
    head = job.running_pod("head")
    cluster.kubectl(
        "wait",
        "--for=condition=Ready",
        f"pod/{head['metadata']['name']}",
        f"--namespace={namespace}",
        "--timeout=120s",
    )
    (ray,) = job.children("rayclusters")
    assert len(job.children("networkpolicies")) == 1

    (container,) = head["spec"]["containers"]
    others = [each for each in container["env"] if not each["name"].startswith("RAY_AUTH")]
    credentials = {
        "right": [each for each in container["env"] if each not in others],
        "none": [{"name": "RAY_AUTH_MODE", "value": "disabled"}],
        "wrong": [
            {"name": "RAY_AUTH_MODE", "value": "token"},
            {"name": "RAY_AUTH_TOKEN", "value": "0" * 64},
        ],
    }
    join = ["ray", "start", f"--address={ray['metadata']['name']}-head-svc:6379"]
    join += ["--node-ip-address=$(QUANTCAL_NODE_IP)", f"--object-store-memory={80 * 2**20}"]
    for name, variables in credentials.items():
        kept = {key: container[key] for key in ("name", "image", "securityContext", "volumeMounts")}
        visitor = kept | {"command": join, "env": others + variables}
        spec = {key: head["spec"][key] for key in ("securityContext", "volumes")}
        spec |= {"containers": [visitor], "restartPolicy": "Never"}
        metadata = {"name": name, "annotations": head["metadata"]["annotations"]}
        cluster.apply(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, namespace
        )

    for name in credentials:
        phase, log = cluster.ending(name, namespace)
        refused = "AuthenticationError" in log
        assert (phase, refused) == (
            ("Succeeded", False) if name == "right" else ("Failed", True)
        ), log
