"""Machines whose driver is too old, or that have no CUDA toolkit."""

import ctypes
import json
import os
import subprocess
import sys
from importlib.metadata import distribution

import pytest
import torch

from quantcal_api.outcome import Cause
from quantcal_worker.calibration.rank import Rank, fetch_model
from quantcal_worker.common.errors import StageError
from quantcal_worker.engine import cuda_toolkit, devices, environment
from quantcal_worker.engine.arguments import kernel_choices
from quantcal_worker.engine.failures import NoKernelError, explained_start
from quantcal_worker.model.source import SourceModel
from quantcal_worker.stages import pipeline
from quantcal_worker.verification.eval_run import EvalRun
from quantcal_worker.verification.evaluator import Evaluator
from quantcal_worker.workspace.context import JobContext
from tests.support.injected import LOOSE
from tests.support.jobs import load_spec
from tests.support.toolkits import write_toolkit
from tests.support.written import PLAIN

CUDA = {"device": "cuda"}
INT8 = {"scheme": "int8-static"} | PLAIN
TOO_OLD = (
    "NVIDIA driver 535.183.01 supports CUDA 12.2, but torch is built for CUDA 13.0, which needs "
    "driver 580 or newer"
)


@pytest.fixture(autouse=True)
def _flashinfer_is_installed(monkeypatch):
    """Our plugin hides it for good, if an earlier test has imported vLLM for a GPU."""
    monkeypatch.delitem(sys.modules, "flashinfer", raising=False)


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """Fits this machine with a GPU, whose kernel module is 535, and with no toolkit."""
    monkeypatch.setattr(os, "environ", os.environ | {"CUDA_HOME": str(tmp_path / "cuda")})
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(pipeline, "gpu_memory_here", lambda: "80Gi")
    (tmp_path / "version").write_text("535.183.01\n")
    monkeypatch.setattr(devices, "_KERNEL_MODULE_VERSION", tmp_path / "version")

    def fit(cuda=(13, 0), capability=90, count=1):
        monkeypatch.setattr(devices, "driver_cuda_version", lambda: cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(capability, 10))

    return fit


def make_sparse(model):
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"index_topk": 2048}))


def on_a_node(spec):
    """Each way in which a GPU pod begins its work."""
    job = JobContext.open(spec)
    task = EvalRun(job, {}, {}, "key", "source")
    return {
        "rank": Rank(job).start,
        "rank's peer": lambda: fetch_model(job),
        "evaluator": Evaluator(task).measure,
        "evaluator's peer": task.fetch,
    }


@pytest.mark.parametrize(("status", "found"), [(0, (12, 2)), (34, None)])
def test_the_version_is_the_one_that_libcuda_gives(tmp_path, monkeypatch, status, found):
    code = f"int cuDriverGetVersion(int *version) {{ *version = 12020; return {status}; }}"
    library = tmp_path / "libcuda.so"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=code, text=True, check=True)
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": ctypes.CDLL(str(library))}.get)
    assert devices.driver_cuda_version() == found


@pytest.mark.parametrize(
    ("command", "device"), [("run", "auto"), ("run", "cuda"), ("quantize", "cuda")]
)
def test_an_old_driver_ends_a_command_before_it_writes(
    gpu, job, quantcal, tmp_path, command, device
):
    gpu(cuda=(12, 2))
    result = quantcal(command, job(engine={"device": device}, quantization=INT8))
    assert (result.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert TOO_OLD in " ".join(result.stderr.split())


@pytest.mark.parametrize(("device", "count"), [("cpu", 1), ("auto", 0)])
def test_an_old_driver_does_not_stop_a_job_on_the_cpu(gpu, job, quantcal, engines, device, count):
    gpu(cuda=(12, 2), count=count)
    result = quantcal("run", job(engine={"device": device}, quantization=INT8))
    assert result.exit_code == 0, result.stderr


def test_forward_compatibility_and_an_older_minor_release_pass(gpu, monkeypatch):
    gpu(cuda=(13, 0))
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    assert devices.why_too_old() is None
    gpu(cuda=(12, 2))
    assert "needs driver 580" in devices.why_too_old()
    os.environ["VLLM_ENABLE_CUDA_COMPATIBILITY"] = "1"
    assert devices.why_too_old() is None


@pytest.mark.parametrize(
    ("cuda", "said", "ways"),
    [
        ((12, 2), TOO_OLD, ["rank", "rank's peer", "evaluator", "evaluator's peer"]),
        (None, "libcuda.so.1 cannot be loaded", ["rank", "evaluator"]),
        ((13, 0), "sparse attention", ["rank's peer", "evaluator", "evaluator's peer"]),
    ],
)
def test_an_unfit_node_fetches_no_model(gpu, job, model, quantcal, monkeypatch, cuda, said, ways):
    make_sparse(model)
    path = job(engine=CUDA, quantization=INT8, verification=LOOSE)
    assert quantcal("prepare", path).exit_code == 0
    gpu(cuda=cuda)
    monkeypatch.delattr(SourceModel, "fetch")
    starts = on_a_node(load_spec(path))
    for way in ways:
        with pytest.raises(StageError, match=said) as caught:
            starts[way]()
        assert caught.value.cause is Cause.CUDA_UNAVAILABLE


def test_sparse_attention_runs_only_with_a_toolkit(gpu, job, model, quantcal, engines, tmp_path):
    gpu()
    make_sparse(model)
    result = quantcal("run", job(engine=CUDA, quantization=INT8))
    assert (result.exit_code, "sparse attention" in result.stderr) == (2, True)
    assert not (tmp_path / "out").exists()
    os.environ["PATH"] = str(write_toolkit(tmp_path / "cuda") / "bin")
    assert quantcal("run", job(engine=CUDA, quantization=INT8)).exit_code == 0


@pytest.mark.parametrize(
    ("capability", "installed", "code"), [(80, False, 3), (80, True, 0), (89, False, 0)]
)
def test_an_fp8_cache_that_no_kernel_reads_ends_the_job_before_it_calibrates(
    gpu, job, quantcal, engines, tmp_path, capability, installed, code
):
    gpu(capability=capability)
    if installed:
        os.environ["PATH"] = str(write_toolkit(tmp_path / "cuda") / "bin")
    sections = {"quantization": INT8 | {"kvCache": {}}, "verification": LOOSE}
    result = quantcal("run", job(engine=CUDA, **sections))
    assert (result.exit_code, bool(engines.calibrated)) == (code, not code), result.stderr
    assert ("FP8 KV cache" in " ".join(result.stderr.split())) == bool(code)


@pytest.mark.parametrize(
    ("release", "programs", "usable"),
    [
        ("12.9", ("nvcc", "c++", "ninja"), True),
        ("11.5", ("nvcc", "c++", "ninja"), False),
        ("13.0", ("nvcc", "ninja"), False),
        ("13.0", ("nvcc", "c++"), False),
    ],
)
def test_flashinfer_needs_a_whole_toolkit(tmp_path, monkeypatch, release, programs, usable):
    folder = write_toolkit(tmp_path / "cuda", release, programs)
    monkeypatch.setattr(os, "environ", {"PATH": str(folder / "bin")})
    assert cuda_toolkit.can_run_flashinfer() == usable


def test_a_toolkit_without_flashinfer_leaves_a_gated_delta_net_to_triton(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": str(write_toolkit(tmp_path / "cuda") / "bin")})
    assert kernel_choices() == {}
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    assert kernel_choices() == {"gdn_prefill_backend": "triton"}


@pytest.mark.parametrize(
    "error",
    [
        ModuleNotFoundError("import of flashinfer halted; None in sys.modules"),
        ModuleNotFoundError("No module named 'flashinfer.norm'; 'flashinfer' is not a package"),
        RuntimeError("Error 803: system has unsupported display driver / cuda driver combination"),
    ],
)
def test_what_only_the_engine_finds_is_not_retried(error):
    with pytest.raises(StageError) as caught, explained_start():
        raise error
    assert caught.value.cause is Cause.CUDA_UNAVAILABLE


def test_a_backend_that_was_passed_over_is_not_taken_for_the_cause():
    said = "No valid attention backend found. Reasons: {FLASHINFER: [import of flashinfer halted]}"
    with pytest.raises(NoKernelError), explained_start(has_every_kernel=False):
        raise ValueError(said)


def test_a_list_of_plugins_that_the_user_allows_gets_ours_too(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "theirs")
    allowed = environment.variables("cuda")["VLLM_PLUGINS"].split(",")
    ours = distribution("quantcal").entry_points.select(group="vllm.platform_plugins").names
    assert set(allowed) == {"theirs", *ours}
