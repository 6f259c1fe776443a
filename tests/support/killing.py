"""Kills a replacement at each of its writes, and checks what a reader would find."""

import itertools

from quantcal_worker.stages.publish import publish
from quantcal_worker.storage import Folder
from quantcal_worker.workspace.context import JobContext
from quantcal_worker.workspace.switch import OutputSwitch

_WRITES = ("write", "write_stream", "create", "delete", "move")


class Killed(BaseException):
    """No handler of the code under test catches it."""


def kill_in_switch(patch, backend, step):
    """The write of this number in a switch fails, and so does every later one."""
    count, switch = itertools.count(), OutputSwitch.switch

    def mortal(write):
        def counted(*arguments):
            if next(count) >= step:
                raise Killed
            return write(*arguments)

        return counted

    def begin(*arguments):
        writes = {name: getattr(backend, name) for name in _WRITES}
        for name, write in writes.items():
            patch.setattr(backend, name, mortal(write))
        switch(*arguments)
        for name, write in writes.items():
            patch.setattr(backend, name, write)

    patch.setattr(OutputSwitch, "switch", begin)


def visible(root: Folder):
    """All that users read of an output, without what differs between two runs of one job."""
    names = root.files(recursive=True)
    files = {n: root.read(n) for n in names if not n.startswith("work/") and "/." not in n}
    fingerprint = files.pop("report.json", b"").partition(b'"fingerprint"')[2][:70]
    return files | {"report.html": "report.html" in files, "report.json": fingerprint}


def assert_whole_or_withdrawn(found, old, new):
    if "model/config.json" in found:
        assert found in (old, new)
    if "calibration/manifest.json" in found:
        artifacts = [
            {name: data for name, data in each.items() if name.startswith("calibration/")}
            for each in (found, old, new)
        ]
        assert artifacts[0] in artifacts[1:]


def kill_at_each_step(monkeypatch, backend, published, restore, look, old, new):
    """Publishes with the arguments `published` again and again, each time killed a write later.

    `restore` puts the output back as it was before, and `look` returns what a reader finds.
    """
    for step in itertools.count():
        restore()
        try:
            with monkeypatch.context() as patch:
                kill_in_switch(patch, backend, step)
                publish(*published)
            break
        except Killed:
            assert_whole_or_withdrawn(look(), old, new)
        JobContext.open(published[0].spec)  # Every stage begins with this.
        assert look() == (new if step else old), step
    assert step > 20
