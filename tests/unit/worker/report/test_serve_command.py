"""The words of the serve command. tests/slow runs it."""

import os
import shlex

import pytest

from quantcal_worker.planning import verification
from quantcal_worker.report.serve_command import serve_command
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.workspace.context import JobContext
from tests.support.jobs import load_spec
from tests.support.models import write_tiny_model
from tests.support.written import PLAIN

FP8 = {"scheme": "fp8-static", "format": "fp8", "kvCache": {}} | PLAIN


@pytest.fixture
def command(job, monkeypatch):
    def command(quantization=FP8, **sections):
        prepare(spec := load_spec(job(quantization=quantization, **sections)))
        return serve_command(JobContext.open(spec))

    monkeypatch.setattr(os, "environ", os.environ.copy())
    return command


def test_the_command_has_what_was_verified_and_keeps_a_path_whole(command, tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "checked_arguments", lambda args, _: args)  # It imports vLLM.
    place = tmp_path / "it's $(here)"
    text = command(verification={"args": {"block_size": 64}}, output={"modelUri": str(place)})
    words = shlex.split(text)
    assert words[0] == "QUANTCAL_DEVICE=cpu"
    assert words[words.index("vllm") :][:3] == ["vllm", "serve", str(place)]
    # This format's loader takes no float32, which is otherwise the choice on a CPU.
    for flag in ("--kv-cache-dtype fp8", "--enforce-eager", "--dtype bfloat16", "--block-size 64"):
        assert flag in text


def test_on_a_gpu_the_command_has_none_of_a_cpus_settings(command):
    text = command(engine={"device": "cuda"})
    assert text.startswith("QUANTCAL_DEVICE=cuda VLLM_USE_FLASHINFER_SAMPLER=0 vllm serve ")
    assert "--enforce-eager" not in text


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_the_command_has_none_of_the_kernels_that_only_verification_uses(command, scheme):
    text = command({"scheme": scheme} | PLAIN, engine={"device": "cuda"})
    assert not any(words in text for words in ("linear-backend", "moe-backend", "STRICT"))


def test_a_format_that_vllm_lacks_gets_a_comment_and_none_of_vllms_settings(command):
    comment, line = command({"scheme": "int8-static", "format": "ascend"} | PLAIN).splitlines()
    assert comment.startswith("# Not for stock vLLM")
    assert line.startswith("vllm serve ")
    assert line.endswith(" --tensor-parallel-size 1 --quantization ascend")


def test_a_size_that_only_verification_uses_cannot_fail_a_job_without_it(command):
    text = command(verification={"enabled": False, "tensorParallel": 3})
    assert "--tensor-parallel-size 1" in text


@pytest.mark.parametrize(
    ("form", "flags"),
    [
        ("compressed-tensors", "--tensor-parallel-size 2 --enable-expert-parallel"),
        ("sglang", "--tp-size 2 --ep-size 2"),
    ],
)
def test_the_command_is_expert_parallel_if_the_job_was(command, model, form, flags):
    write_tiny_model(model, "qwen3_moe")
    quantization = {"scheme": "int8-dynamic", "format": form} | PLAIN
    assert flags in command(quantization, parallelism={"tensorParallel": 2, "expertParallel": True})
