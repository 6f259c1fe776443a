"""The images that `make images` built. `make test-images` runs this, and names them."""

import json
import os

import pytest

from tests.cluster.jobs.inputs import FP8, ON_CPU, PODS
from tests.cluster.product import installed, operator_pods

PARTS = ("operator", "worker")
NODE = {"kubernetes.io/hostname": "node1"}

PROBE = """\
import ctypes, importlib.util, json, os, pathlib, py_compile, sys
from triton.runtime import build, cache

folder = cache.get_cache_manager("00" * 32).cache_dir
module = build.compile_module_from_src(sys.argv[1], "launcher")
source = pathlib.Path(importlib.util.find_spec("vllm").origin)
stamp = pathlib.Path(importlib.util.cache_from_source(source)).read_bytes()[8:12]
mounts = [line.split()[1] for line in open("/proc/mounts")]
print(json.dumps({
    "user": os.getuid(),
    "root is read-only": bool(os.statvfs("/").f_flag & os.ST_RDONLY),
    "cache is writable": os.access(folder, os.W_OK),
    "built": module.__name__,
    "verbs": [ctypes.CDLL(name)._name for name in ("libibverbs.so.1", "libmlx5.so.1")],
    "bytecode is current": int.from_bytes(stamp, "little") == int(source.stat().st_mtime),
    "mounted programs": [path for path in mounts if path.startswith(("/usr", "/opt"))],
    "build secrets": [path for path in pathlib.Path("/run/secrets").glob("*") if path.read_bytes()],
}, default=str))
"""
LAUNCHER = """\
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher"};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }
"""


@pytest.fixture(scope="module")
def images():
    return {part: os.environ["QUANTCAL_IMAGES"].format(part=part) for part in PARTS}


@pytest.fixture(scope="module", autouse=True)
def operator(cluster, images):
    """On one node only: each takes twice an image's size in disk."""
    options = [f"--set-json=operator.nodeSelector={json.dumps(NODE)}"]
    for part, image in images.items():
        repository, _, tag = image.rpartition(":")
        options += [f"--set-string={part}.image.repository={repository},{part}.image.tag={tag}"]
    builder, (node,) = os.environ["QUANTCAL_BUILDER"], NODE.values()
    with cluster.built_images(builder, images.values(), node), installed(cluster, *options):
        yield


def images_of(pods):
    return {container["image"] for pod in pods for container in pod["spec"]["containers"]}


@pytest.mark.timeout(1800)
def test_a_whole_job_runs_from_the_images(cluster, submit, bucket, images):
    job = submit(
        "built",
        dataset={"uri": f"{bucket}/rows.jsonl", "samples": 8},
        engine=ON_CPU,
        calibration={"kvCache": {"search": {}}},
        quantization=FP8,
        verification={"dataset": {"uri": f"{bucket}/held-out.jsonl", "samples": 4}},
        pods=PODS | {"nodeSelector": NODE},
    )

    job.wait_for("Succeeded", timeout=1500)

    status = job.status()
    stages = [stage["name"] for stage in status["stages"]]
    assert stages == ["prepare", "calibrate", "merge", "quantize", "verify"]
    assert "config.json" in cluster.s3.list(status["outputs"]["model"])
    assert images_of(job.children("pods")) == {images["worker"]}
    assert images_of(operator_pods(cluster)) == {images["operator"]}


def test_triton_can_build_a_launcher_in_a_pod_that_mounts_no_environment(
    cluster, namespace, submit
):
    job = submit("model", pods=PODS | {"nodeSelector": {"no": "node"}})
    (prepare,) = cluster.wait_until(lambda: job.children("jobs"), "the first stage")
    spec = prepare["spec"]["template"]["spec"] | {"nodeSelector": NODE}
    spec["containers"][0] |= {"command": ["python", "-c", PROBE, LAUNCHER], "args": []}
    metadata = prepare["spec"]["template"]["metadata"] | {"name": "probe", "labels": {}}
    cluster.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, namespace
    )

    _, log = cluster.ending("probe", namespace)

    assert json.loads(log.splitlines()[-1]) == {
        "user": 1000,
        "root is read-only": True,
        "cache is writable": True,
        "built": "launcher",
        "verbs": ["libibverbs.so.1", "libmlx5.so.1"],
        "bytecode is current": True,
        "mounted programs": [],
        "build secrets": [],
    }
