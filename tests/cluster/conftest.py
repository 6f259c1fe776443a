"""Fixtures of the cluster tier. The docstring of `testbed` says what they offer."""

import pytest

from tests.cluster import testbed
from tests.support.checkout import ROOT
from tests.support.skipping import skip_unless_ci


@pytest.fixture(scope="session")
def cluster():
    if reason := testbed.why_unsupported():
        skip_unless_ci(reason)
    with testbed.running() as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    with cluster.namespace() as name:
        yield name


@pytest.fixture(scope="module")
def crd(cluster):
    """With no operator. It goes afterwards: Helm will not install over one that it does not own."""
    files = f"--filename={ROOT / 'crds'}"
    cluster.kubectl("apply", files)
    cluster.wait_for_crds(files)
    yield
    cluster.kubectl("delete", files)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Add the namespace's state to a failure's report, before the fixture deletes it."""
    report = yield
    fixtures = getattr(item, "funcargs", {})
    if report.failed and call.when != "teardown" and "namespace" in fixtures:
        report.sections.append(("cluster", fixtures["cluster"].dump(fixtures["namespace"])))
    return report
