"""The operator is stopped, and upgraded."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.cluster.product import (
    helm_install,
    operator_pods,
    operator_stopped,
)


def test_a_namespace_goes_while_the_operator_is_stopped(cluster, namespace, submit):
    submit("doomed").wait_for("Preparing")

    with operator_stopped(cluster):
        cluster.kubectl("delete", "namespace", namespace, "--timeout=90s")

    assert cluster.get("namespace", namespace) is None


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
    assert cluster.get("crd", crd)["spec"]["names"]["shortNames"] == ["caljob"]
