"""Two writers may both find that every shard is there, and so both finish the checkpoint."""

import itertools
import shutil

import pytest

from quantcal_api.spec import Storage
from quantcal_worker.quantization import layout
from quantcal_worker.stages.quantize import quantize
from quantcal_worker.storage import Folder
from quantcal_worker.storage.local import Local
from tests.support.injected import LOOSE
from tests.support.killing import visible
from tests.support.stored import prepare_and_merge
from tests.support.written import PLAIN

REQUESTS = ("files", "stream", "read_range", "write", "write_stream", "create", "delete", "move")


def write_overtaken(patch, spec, step):
    """Runs writer 0, and all of writer 1 before its request number `step`, if it makes so many."""
    count = itertools.count()

    def interrupted(request):
        def counted(backend, key, *arguments, **options):
            # In one process, a writer that reads the source holds a lock that the other needs.
            if f"/{key}".startswith(spec.output.uri) and next(count) == step:
                quantize(spec, 1)
            return request(backend, key, *arguments, **options)

        return counted

    for name in REQUESTS:
        patch.setattr(Local, name, interrupted(getattr(Local, name)))
    quantize(spec, 0)
    return next(count) > step


@pytest.mark.slow
@pytest.mark.parametrize(
    "sections",
    [{}, {"verification": LOOSE}, {"output": {"overwrite": True}}],
    ids=["unverified", "verified", "replacing"],
)
def test_the_last_writer_may_be_overtaken_at_any_step(
    job, quantcal, tmp_path, monkeypatch, sections
):
    monkeypatch.setattr(layout, "SHARD_BYTES", 200_000)
    if "output" in sections:
        assert quantcal("run", job(quantization={"scheme": "int8-dynamic"} | PLAIN)).exit_code == 0
    quantization = {"scheme": "fp8-static", "parallelism": 2} | PLAIN
    spec, out = prepare_and_merge(job(quantization=quantization, **sections)), tmp_path / "out"

    def result():
        lock = (out / "model/.quantcal-model.json").read_text()
        return visible(Folder.open(str(out), Storage())), lock

    quantize(spec, 1)
    half_written = shutil.copytree(out, tmp_path / "half-written")
    quantize(spec, 0)
    undisturbed = result()
    for step in itertools.count():
        shutil.rmtree(out)
        shutil.copytree(half_written, out)
        with monkeypatch.context() as patch:
            if not write_overtaken(patch, spec, step):
                break
        assert result() == undisturbed, step
    assert step > 50
