"""The operator works without KubeRay, under load, and through its own upgrade."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

from benchmarks import operator_load
from tests.cluster.product import helm_install, operator_pods, operator_stopped


def test_a_job_waits_for_kuberay_and_deleting_it_frees_its_gpus_without_the_operator(
    cluster, submit
):
    with cluster.without_kuberay():
        job = submit("early")
        job.wait_for("Provisioning", "KubeRayMissing")
    cluster.wait_until(job.gpu_pods, "a worker to be placed")

    with operator_stopped(cluster):
        job.kubectl("delete", "--timeout=10s")
        job.wait_until_gpus_are_free()


def test_the_operator_load_benchmark_runs(cluster, namespace, capsys):
    operator_load.measure(cluster, namespace, count=3, rest_seconds=1)

    printed = capsys.readouterr().out
    assert re.search(r"Applying 3 jobs took \d+ s\n.* last first child: \d+ s\n", printed)
    assert re.search(r"Writes in 1 s at rest: \d+\n.* at rest: [\d.]+% of a core\n", printed)
    assert 20 < int(re.search(r"peak memory: (\d+) MiB", printed)[1]) < 256


def test_an_upgrade_never_runs_two_operators_and_updates_the_crd(cluster):
    crd = "calibrationjobs.quantcal.dev"
    older = json.dumps({"spec": {"names": {"shortNames": ["older"]}}})
    cluster.kubectl("patch", "crd", crd, "--type=merge", f"--patch={older}", "--field-manager=helm")
    (before,) = cluster.wait_until(lambda: operator_pods(cluster), "an operator")

    with ThreadPoolExecutor() as background:
        setting = "--set=operator.resources.requests.cpu=101m,allowRdma=true"
        upgrade = background.submit(
            helm_install, cluster, setting, "--force-conflicts", verb="upgrade"
        )
        most = 0
        while not upgrade.done():
            most = max(
                most,
                sum(p["status"]["phase"] in ("Pending", "Running") for p in operator_pods(cluster)),
            )
        upgrade.result()

    assert most == 1
    assert before["metadata"]["name"] not in [p["metadata"]["name"] for p in operator_pods(cluster)]
    assert cluster.get("customresourcedefinition", crd)["spec"]["names"]["shortNames"] == ["caljob"]
