"""Whether this machine can run the cluster."""

import os
import platform
import shutil

from tests.support.commands import run

from . import install


def why_unsupported():
    """The reason that the cluster cannot run here, or None."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the test cluster needs Linux on x86-64"
    if os.geteuid() != 0:
        return "the test cluster needs root, to make namespaces and cgroups"
    probe = run(["unshare", "--net", "--mount", "--pid", "--cgroup", "--fork", "true"], check=False)
    if probe.returncode:
        return f"the test cluster cannot make its namespaces: {probe.stderr.strip()}"
    if os.statvfs("/sys/fs/cgroup").f_flag & os.ST_RDONLY and not _has_writable_v1_cgroups():
        return "the test cluster needs a writable /sys/fs/cgroup"
    if (missing := install.missing_debian_packages()) and not shutil.which("apt-get"):
        return f"the test cluster needs apt-get to install {', '.join(missing)}"
    return None


def _has_writable_v1_cgroups():
    return os.access("/sys/fs/cgroup/memory", os.W_OK)
