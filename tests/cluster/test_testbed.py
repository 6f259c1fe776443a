"""What the other cluster tests take for granted."""

import ipaddress
import json

from tests.cluster.testbed import network

DOCKERFILE = """\
FROM base AS build
ENV STAGE=build
FROM base
ENV GREETING="hello there" \\
    PATH=/app/bin:$PATH
WORKDIR /tmp
USER 1000:1000
ENTRYPOINT ["python", "-c"]
"""

PROBE = """\
import json, os, socket, sys, urllib.request
import quantcal_api

facts = {
    "user": [os.getuid(), os.getgid()],
    "folder": os.getcwd(),
    "env": [os.environ.get("GREETING"), os.environ.get("STAGE")],
    "source is read-only": bool(os.statvfs(quantcal_api.__path__[0]).f_flag & os.ST_RDONLY),
    "service": socket.gethostbyname("kubernetes.default"),
    "minio": urllib.request.urlopen(sys.argv[1] + "/minio/health/live").status,
}
socket.create_connection((facts["service"], 443), timeout=30).close()
with open("/claim/facts.json", "w") as file:
    json.dump(facts, file)
"""

RESTRICTED = {
    "runAsNonRoot": True,
    "readOnlyRootFilesystem": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def run_pod(cluster, namespace, folder, **container):
    """Run a restricted pod to its end, with `folder` at /claim, and return its log."""
    (folder / "Dockerfile").write_text(DOCKERFILE)
    cluster.claim("files", namespace, folder)
    container |= {
        "name": "probe",
        "image": cluster.image_from(folder / "Dockerfile"),
        "securityContext": RESTRICTED,
        "resources": {"limits": {"cpu": 8, "nvidia.com/gpu": 4}},
        "volumeMounts": [{"name": "files", "mountPath": "/claim"}],
    }
    spec = {
        "restartPolicy": "Never",
        "containers": [container],
        "volumes": [{"name": "files", "persistentVolumeClaim": {"claimName": "files"}}],
    }
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": spec}
    cluster.apply(pod, namespace)
    phase, log = cluster.ending("probe", namespace)
    assert phase == "Succeeded", log
    return log


def test_a_restricted_pod_runs_our_code_and_reaches_services(cluster, namespace, tmp_path):
    run_pod(cluster, namespace, tmp_path, args=[PROBE, cluster.s3.endpoint])

    assert json.loads((tmp_path / "facts.json").read_text()) == {
        "user": [1000, 1000],
        "folder": "/tmp",
        "env": ["hello there", None],
        "source is read-only": True,
        "service": cluster.get("service", "kubernetes", "default")["spec"]["clusterIP"],
        "minio": 200,
    }


def test_no_route_leads_out(cluster, namespace, tmp_path):
    show_routes = ["ip", "-json", "route"]
    tables = [run_pod(cluster, namespace, tmp_path, command=show_routes)]
    tables += [cluster.run([*network.inside(p), *show_routes]).stdout for p in network.PLACES]

    ours = (network.MACHINES, network.PODS, network.SERVICES)
    for table in tables:
        destinations = [route["dst"] for route in json.loads(table)]
        assert destinations
        assert "default" not in destinations
        for destination in map(ipaddress.ip_network, destinations):
            assert any(map(destination.subnet_of, ours))
