import json
import shutil

import pytest
import yaml

from tests.cluster.product import (
    CHART,
    HOME_NAMESPACE,
    Job,
    document,
    helm_install,
    installed,
    operator_pods,
)
from tests.cluster.testbed.admission import ASSIGNED_USER
from tests.support.specs import MINIMAL_SPEC

SUSPENDED = MINIMAL_SPEC | {"suspend": True}


def may(cluster, *request):
    account = f"--as=system:serviceaccount:{HOME_NAMESPACE}:quantcal-operator"
    answer = cluster.kubectl("auth", "can-i", *request, account, check=False)
    return {"yes": True, "no": False}[answer.stdout.strip()]


def render(cluster, *options, chart=CHART):
    """The chart's objects by kind, with no cluster asked."""
    text = cluster.helm("template", chart, f"--namespace={HOME_NAMESPACE}", *options).stdout
    return {each["kind"]: each for each in yaml.load_all(text, yaml.CSafeLoader) if each}


def test_the_chart_says_when_kuberay_is_missing(cluster):
    with cluster.without_kuberay():
        refused = helm_install(cluster, check=False)
        with installed(cluster, "--set=requireKubeRay=false") as allowed:
            assert "KubeRay is not installed" in allowed.stdout

    assert refused.returncode != 0
    assert "Install the KubeRay operator first" in refused.stderr


def test_the_operator_runs_as_any_user_cannot_read_secrets_and_the_crd_outlives_it(cluster):
    with installed(cluster):
        users = {pod["spec"]["securityContext"]["runAsUser"] for pod in operator_pods(cluster)}
        assert users == {ASSIGNED_USER}
        assert may(cluster, "create", "jobs")
        assert may(cluster, "create", "networkpolicies")
        assert not may(cluster, "get", "secrets")
        assert not may(cluster, "list", "secrets")
        assert not may(cluster, "create", "pods")
        assert not may(cluster, "get", "pods", "--subresource=log")

    assert cluster.get("customresourcedefinition", "calibrationjobs.quantcal.dev") is not None


def test_an_operator_limited_to_a_namespace_serves_it_and_no_other(cluster, namespace):
    def refusal():
        return cluster.dry_run(document("elsewhere", SUSPENDED), check=False).stderr

    with installed(cluster, f"--set=namespaces={{{namespace}}}"):
        Job(cluster, namespace, "served", SUSPENDED).wait_for("Suspended", timeout=60)

        assert may(cluster, "create", "jobs", f"--namespace={namespace}")
        assert not may(cluster, "create", "jobs", "--namespace=default")
        assert not may(cluster, "list", "pods", "--all-namespaces")
        message = cluster.wait_until(refusal, "the policy to take effect", timeout=30)
        assert "quantcal does not serve this namespace" in message
        assert namespace in message


def test_by_default_remote_code_is_forbidden_and_nothing_else_is_limited(cluster):
    objects = render(cluster)

    assert objects["Deployment"]["spec"]["template"]["spec"]["containers"][0]["args"] == [
        "--worker-image=quantcal-worker:0.2.0",
        f"--own-namespace={HOME_NAMESPACE}",
        "--log-format=json",
        "--health-port=8080",
        "--metrics-port=9090",
    ]
    assert not {"Role", "ValidatingAdmissionPolicy", "ServiceMonitor"} & objects.keys()


def test_the_limits_reach_the_operator(cluster):
    objects = render(cluster, "--set=namespaces={a,b},allowedImages={*/ml:*},allowRemoteCode=true")

    args = objects["Deployment"]["spec"]["template"]["spec"]["containers"][0]["args"]
    limits = {"--namespace=a", "--namespace=b", "--allowed-image=*/ml:*", "--allow-remote-code"}
    assert limits <= set(args)
    assert not {"ClusterRole", "ClusterRoleBinding"} & objects.keys()


def test_the_service_monitor_leads_to_the_operators_metrics(cluster):
    values = "metrics.serviceMonitor.enabled=true,metrics.serviceMonitor.labels.release=ours"
    objects = render(cluster, f"--set={values}")

    monitor, service = objects["ServiceMonitor"], objects["Service"]
    pod = objects["Deployment"]["spec"]["template"]
    [endpoint], [port] = monitor["spec"]["endpoints"], service["spec"]["ports"]
    assert monitor["metadata"]["labels"]["release"] == "ours"
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert (endpoint["port"], endpoint["honorLabels"]) == (port["name"], True)
    assert {"name": port["targetPort"], "containerPort": 9090} in pod["spec"]["containers"][0][
        "ports"
    ]


def test_under_an_alias_the_pod_keeps_the_label_that_network_policies_admit(cluster, tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/quantcal")
    dependency = {"name": "quantcal", "version": "*", "alias": "other"}
    parent = {"apiVersion": "v2", "name": "all", "version": "1.0.0", "dependencies": [dependency]}
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent))

    pod = render(cluster, chart=tmp_path)["Deployment"]["spec"]["template"]

    assert pod["metadata"]["labels"]["app.kubernetes.io/name"] == "quantcal"


@pytest.mark.parametrize(
    "setting",
    [
        "worker.imag=x",
        "operator.image.pullPolicy=Sometimes",
        "operator.logFormat=xml",
        "namespaces={team-*}",
        "metrics.serviceMonitor.enable=true",
    ],
)
def test_a_misspelt_value_is_refused(cluster, setting):
    answer = cluster.helm("template", CHART, f"--set={setting}", check=False)

    assert "don't meet the specifications of the schema" in answer.stderr
