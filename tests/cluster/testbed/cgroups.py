"""A cgroup for each node, which the node then sees as the root of its own hierarchy."""

import shlex
from pathlib import Path

from tests.support.commands import wait_until

from .paths import NAME, STATE

ROOT = Path("/sys/fs/cgroup")
RECORD = STATE / "cgroups"


def create(node_name):
    """Make a node's cgroup, and return the words that make the command after them run in it."""
    parents = [_v2_parent()] if (ROOT / "cgroup.controllers").exists() else _v1_parents()
    groups = [parent / f"{NAME}-{node_name}" for parent in parents]
    with RECORD.open("a") as record:
        record.writelines(f"{group}\n" for group in groups)
    for group in groups:
        group.mkdir(exist_ok=True)
        _inherit_cpuset(group)
    members = shlex.join(str(group / "cgroup.procs") for group in groups)
    return ["sh", "-c", f'echo $$ | tee {members} >/dev/null && exec "$@"', "sh"]


def remove():
    """Remove every cgroup that was recorded, waiting for its processes to finish dying."""
    if RECORD.exists():
        for group in map(Path, RECORD.read_text().splitlines()):
            wait_until(lambda group=group: _removed(group), f"{group} to empty", interval=0.1)
        RECORD.unlink()


def _v1_parents():
    """Our own cgroup in each hierarchy, so that pods stay within the caller's limits."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return [
        ROOT / controllers.removeprefix("name=") / path.lstrip("/")
        for _, controllers, path in lines
        if controllers
    ]


def _v2_parent():
    """The root: in v2 no other cgroup may both hold processes and pass controllers down."""
    (ROOT / "cgroup.subtree_control").write_text("+cpu +cpuset +memory +pids")
    return ROOT


def _inherit_cpuset(group):
    """A v1 cpuset starts with no CPUs and no memory, and takes no process until it has both."""
    if (group / "cpuset.effective_cpus").exists():
        for setting in ("cpuset.cpus", "cpuset.mems"):
            (group / setting).write_text((group.parent / setting).read_text())


def _removed(group):
    try:
        for child in filter(Path.is_dir, list(group.iterdir())):
            _removed(child)
        group.rmdir()
    except OSError:
        return not group.exists()
    return True
