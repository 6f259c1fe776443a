"""Two long jobs run in the background while this folder's other tests wait on the cluster.

Neither holds a GPU, and the one that stops its storage has a MinIO of its own. That job also kills
the operator once, so no test here may rely on the operator's log or metrics.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.jobs.concurrent.kills import run_with_kills
from tests.cluster.jobs.concurrent.whole_job import run_whole_job
from tests.cluster.testbed.admission import ASSIGNS_USERS


@pytest.fixture(scope="package", autouse=True)
def start_long_jobs_early(request):
    used = {name for test in request.session.items for name in test.fixturenames}
    for name in sorted(used & {"whole_job", "job_with_kills"}):
        request.getfixturevalue(name)


@pytest.fixture(scope="package")
def whole_job(cluster, spec_in, bucket, inputs, tmp_path_factory):
    """The future of what `run_whole_job` returns."""
    folder = tmp_path_factory.mktemp("whole-job")
    with cluster.namespace(ASSIGNS_USERS) as namespace, ThreadPoolExecutor() as background:
        cluster.claim("inputs", namespace, inputs)
        spec = spec_in(namespace)
        yield background.submit(run_whole_job, cluster, namespace, spec, bucket, folder)


@pytest.fixture(scope="package")
def job_with_kills(cluster, spec_in, inputs, site, tmp_path_factory):
    """The future of what `run_with_kills` returns."""
    folder = tmp_path_factory.mktemp("kills")
    with ThreadPoolExecutor() as background:
        yield background.submit(run_with_kills, cluster, spec_in, inputs, site, folder, stub=True)
