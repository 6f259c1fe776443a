"""`verify` judges the files that are there."""

import hashlib
import json
import os

import pytest

from quantcal_worker.stages.quantize import quantize
from tests.support.injected import LOOSE
from tests.support.jobs import report_in, without_lock
from tests.support.stored import prepare_and_merge
from tests.support.written import PLAIN

SHARD, TEMPLATE = "model-00001-of-00001.safetensors", "chat_template.jinja"


@pytest.fixture
def path(job, quantcal, engines, model):
    (model / TEMPLATE).write_text("{{ messages }}")
    (model / "prod.env").write_text("private")
    path = job(quantization={"scheme": "fp8-dynamic"} | PLAIN, verification=LOOSE)
    assert quantcal("run", path).exit_code == 0
    return path


@pytest.fixture
def folder(path):
    return path.parent / "out/model"


def test_every_published_file_has_its_hash_and_the_report_lists_the_others(folder):
    recorded = json.loads((folder / ".quantcal-model.json").read_text())["hashes"]
    files = without_lock(folder)
    assert recorded == {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    assert report_in(folder.parent)["checkpoint"]["leftOut"] == ["prod.env"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [(SHARD, lambda data: data[:-4000] + bytes(4000)), (TEMPLATE, lambda _: b"")],
    ids=["weights", "template"],
)
def test_a_changed_file_fails_and_is_mended_only_with_overwrite(
    path, folder, quantcal, engines, name, damage
):
    sound, status = without_lock(folder), (folder / name).stat()
    (folder / name).write_bytes(damage(sound[name]))
    os.utime(folder / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    for command in ("verify", "run"):
        result = quantcal(command, path)
        assert (result.exit_code, report_in(folder.parent)["passed"]) == (3, False)
        assert f"does not hold {name} as it was written" in result.stderr
        assert without_lock(folder) == sound | {name: damage(sound[name])}
    assert quantcal("run", path, "--overwrite").exit_code == 0
    assert (without_lock(folder), len(engines)) == (sound, 2)


def test_a_missing_file_fails_and_the_next_run_writes_it(path, folder, quantcal):
    sound = without_lock(folder)
    for name in (SHARD, TEMPLATE):
        (folder / name).unlink()
        assert quantcal("verify", path).exit_code == 3, name
        assert (quantcal("run", path).exit_code, without_lock(folder)) == (0, sound), name


def test_a_file_that_a_loader_would_read_beside_ours_fails(path, folder, quantcal):
    for name in ("model.safetensors", "adapter_config.json", "tokenizer.json"):
        (folder / name).write_text("{}")
        result = quantcal("verify", path)
        assert (result.exit_code, f"holds {name}" in result.stderr) == (3, True), name
        (folder / name).unlink()


@pytest.mark.parametrize("name", [SHARD, TEMPLATE])
def test_damage_that_is_found_as_the_engine_starts_leaves_no_measurement(
    job, quantcal, engines, model, tmp_path, name
):
    (model / TEMPLATE).write_text("{{ messages }}")
    path = job(quantization={"scheme": "fp8-dynamic"} | PLAIN, verification=LOOSE)
    quantize(prepare_and_merge(path))
    file = tmp_path / "out/model" / name
    sound = file.read_bytes()
    file.write_bytes(sound[:-4] + bytes(4))
    result = quantcal("verify", path)
    assert (result.exit_code, f"does not hold {name}" in result.stderr) == (3, True)
    assert not list(tmp_path.glob("out/work/*/verification/*/*-*.json"))
    assert (quantcal("run", path).exit_code, file.read_bytes()) == (0, sound)
