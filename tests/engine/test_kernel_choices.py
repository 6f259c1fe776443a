"""Checks which kernels vLLM picks on each kind of GPU, with and without a CUDA toolkit.

The image is a pip install of the locked packages, so one interpreter stands for both.
"""

import json
import os
import re
import sys

import pytest

from quantcal_worker.engine import environment
from tests.cluster.testbed.dockerfile import runtime_config
from tests.support import commands
from tests.support.checkout import ROOT
from tests.support.jobs import ENGINE_SET
from tests.support.toolkits import write_toolkit

NEEDS_NVCC = re.compile(r"flashinfer|trtllm|deep_?gemm|tilelang", re.IGNORECASE)
ATTENTION = ("attention", "MLA")


@pytest.fixture(scope="module")
def picks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    image = runtime_config((ROOT / "worker/Dockerfile").read_text())
    env = {name: value for name, value in os.environ.items() if not name.startswith(ENGINE_SET)}
    env |= dict(each.split("=", 1) for each in image["Env"])
    env["PATH"] = env["PATH"].replace(env["VIRTUAL_ENV"], sys.prefix)
    # The machine that runs this may have a toolkit, which the image does not.
    env |= environment.variables("cuda") | {"HOME": str(folder), "CUDA_HOME": str(folder)}
    # It runs as a script, since importing this package would choose the CPU.
    argv = [sys.executable, ROOT / "tests/engine/kernel_choices.py", write_toolkit(folder / "cuda")]
    return json.loads(commands.run(argv, env=env, cwd=ROOT).stdout.splitlines()[-1])


def needing_nvcc(chosen):
    return {kind for kind, pick in chosen.items() if NEEDS_NVCC.search(pick)}


@pytest.mark.parametrize("gpu", ["80", "89", "90", "100"])
def test_without_a_toolkit_nothing_that_is_picked_needs_nvcc(picks, gpu):
    chosen = picks["no toolkit"][gpu]
    assert needing_nvcc(chosen) == set()
    assert "none" not in [pick for kind, pick in chosen.items() if kind.startswith(ATTENTION)]


def test_left_alone_vllm_picks_flashinfer_with_no_toolkit(picks):
    everywhere = {"all-reduce", "fused all-reduce"}
    found = {gpu: needing_nvcc(chosen) for gpu, chosen in picks["stock vLLM"].items()}
    assert found["80"] == found["89"] == everywhere | {"attention, fp8 cache"}
    assert found["90"] == everywhere | {"GDN prefill"}
    assert found["100"] > {"attention, auto cache", "MLA, auto cache", "MLA prefill, 256 wide"}


def test_a_toolkit_brings_back_every_kernel_but_the_all_reduce(picks):
    for gpu, chosen in picks["toolkit"].items():
        stock = needing_nvcc(picks["stock vLLM"][gpu])
        assert stock - needing_nvcc(chosen) == {"all-reduce", "fused all-reduce"}


def test_tritons_attention_reads_an_fp8_cache_from_sm89_on(picks):
    """Verification refuses an older GPU for this before it loads anything."""
    found = {gpu: chosen["FP8 cache in Triton"] for gpu, chosen in picks["no toolkit"].items()}
    assert found == {"80": "False", "89": "True", "90": "True", "100": "True"}


@pytest.mark.parametrize("gpu", ["89", "90"])
def test_before_blackwell_nvfp4_is_verified_on_vllms_emulation(picks, gpu):
    chosen = picks["microscaling"][gpu]
    assert all("Emulation" in kernel for kernel in chosen["nvfp4"]), chosen
    assert all(kernel.startswith(("Marlin", "Humming")) for kernel in chosen["nvfp4 as served"])


def test_blackwell_verifies_nvfp4_on_its_own_kernels(picks):
    chosen = picks["microscaling"]["100"]
    assert chosen["nvfp4"] == [
        "CutlassNvFp4LinearKernel",
        "CutlassExpertsFp4",
    ]


@pytest.mark.parametrize("gpu", ["80", "89", "90"])
def test_before_blackwell_mx_is_verified_on_kernels_that_leave_the_probes_inputs_alone(picks, gpu):
    chosen = picks["microscaling"][gpu]
    assert all(kernel.startswith("Marlin") for kernel in chosen["mxfp4"] + chosen["mxfp8"]), chosen
