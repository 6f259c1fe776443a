import pytest

from tests.cluster.product import CHART, HOME_NAMESPACE, helm_install, installed


def test_the_chart_says_when_kuberay_is_missing(cluster):
    with cluster.without_kuberay():
        refused = helm_install(cluster, check=False)
        with installed(cluster, "--set=requireKubeRay=false") as allowed:
            assert "KubeRay is not installed" in allowed.stdout

    assert refused.returncode != 0
    assert "Install the KubeRay operator first" in refused.stderr


def test_the_operator_cannot_read_secrets_and_the_crd_outlives_it(cluster):
    def may(verb, resource):
        account = f"--as=system:serviceaccount:{HOME_NAMESPACE}:quantcal-operator"
        return cluster.kubectl("auth", "can-i", verb, resource, account, check=False).stdout.strip()

    with installed(cluster):
        assert may("create", "jobs") == "yes"
        assert may("get", "secrets") == may("list", "secrets") == may("create", "pods") == "no"

    assert cluster.get("crd", "calibrationjobs.quantcal.dev") is not None


def test_the_chart_renders_with_no_cluster_to_ask(cluster):
    assert "kind: Deployment" in cluster.helm("template", CHART).stdout


@pytest.mark.parametrize("setting", ["worker.imag=x", "operator.image.pullPolicy=Sometimes"])
def test_a_misspelt_value_is_refused(cluster, setting):
    answer = cluster.helm("template", CHART, f"--set={setting}", check=False)

    assert "don't meet the specifications of the schema" in answer.stderr
