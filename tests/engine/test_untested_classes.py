"""vLLM judges a class that no family has tested while the job is planned."""

import tempfile

import pytest
import torch

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.engine.patches import Patches
from quantcal_worker.stages.check import check
from tests.support import breaking
from tests.support.jobs import artifact, load_spec, run_here
from tests.support.models import configure, write_tiny_model
from tests.support.strangers import write_stranger_job


def mistral(folder, edit=None, **settings):
    source = write_tiny_model(folder / "source", "llama", edit=edit, num_key_value_heads=4)
    own = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    configure(source, **own | settings)
    return source


def planned(source, **sections):
    return check(load_spec(write_stranger_job(source.parent, source, **sections)))


def refusal(source, **sections):
    with pytest.raises(StageError) as caught:
        planned(source, **sections)
    assert caught.value.cause is Cause.INVALID_MODEL
    assert not (source.parent / "out").exists()
    return str(caught.value)


def test_a_class_that_vllm_lacks_is_refused(tmp_path):
    message = refusal(mistral(tmp_path, model_type="xglm", architectures=["XGLMForCausalLM"]))
    assert "['XGLMForCausalLM'] are not supported for now." in message
    assert "LlamaForCausalLM" not in message


def test_a_tensor_that_vllm_needs_is_named(tmp_path):
    source = mistral(tmp_path, breaking.without("1.post_attention_layernorm"))
    assert "layers.1.post_attention_layernorm.weight" in refusal(source)


def test_a_temporary_folder_named_like_hardware_does_not_excuse_a_model(tmp_path, monkeypatch):
    source = mistral(tmp_path, model_type="novel", auto_map={"AutoConfig": "own.Config"})
    (scratch := tmp_path / "gpu-scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert "needs model.trustRemoteCode" in refusal(source)


def test_a_tensor_named_like_hardware_does_not_excuse_a_model(tmp_path):
    stray = {"model.meta_tokens": torch.zeros(4)}
    assert "'meta_tokens'" in refusal(mistral(tmp_path, lambda tensors: tensors.update(stray)))


@pytest.mark.parametrize("model_type", ["xglm", "meta_kernel"])
def test_a_class_named_like_hardware_does_not_excuse_a_model(tmp_path, model_type):
    source = mistral(tmp_path, model_type=model_type, architectures=["KernelForCausalLM"])
    assert "kernel" in refusal(source).lower()


def test_a_missing_setting_named_like_hardware_does_not_excuse_a_model(tmp_path):
    source = mistral(tmp_path, architectures=["Mamba2ForCausalLM"], state_size=16)
    assert "has no attribute 'conv_kernel'" in refusal(source)


def test_a_model_that_asks_for_a_gpu_is_accepted_as_unchecked(tmp_path):
    source = mistral(tmp_path, model_type="novel", auto_map={"AutoConfig": "own.Config"})
    (source / "own.py").write_text("raise ValueError('there is no CUDA kernel')")
    notes = planned(source, model={"uri": str(source), "trustRemoteCode": True}).plan.notes
    assert any("unchecked" in note and "no CUDA kernel" in note for note in notes)


def test_a_draft_that_vllm_cannot_load_is_left_uncalibrated(tmp_path):
    source = write_tiny_model(tmp_path / "source", "deepseek_v3")
    configure(source, model_type="deepseek_v2", architectures=["DeepseekV2ForCausalLM"])
    job = planned(source)
    assert not job.plan.engine.mtp
    assert not job.plan.verification.baseline.draft
    assert not [note for note in job.plan.notes if "unchecked" in note]
    assert "an MTP layer that vLLM cannot load" in refusal(source, calibration={"mtp": "enabled"})


def test_a_module_that_is_never_called_is_left_out_if_it_is_not_needed(tmp_path, monkeypatch):
    idle, attach = "model.layers.1.self_attn.o_proj", Patches.before

    def all_but_one(patches, owner, *arguments):
        if getattr(owner, "prefix", "") != idle:
            attach(patches, owner, *arguments)

    monkeypatch.setattr(Patches, "before", all_but_one)
    sections = {"quantization": {"scheme": "fp8-static", "ignore": [idle]}}
    sections["verification"] = {"enabled": False}
    output = run_here(write_stranger_job(tmp_path, mistral(tmp_path), **sections))
    outputs = [key for key in artifact(output, "activation_stats.json") if "o_proj" in key]
    assert outputs == ["model.layers.0.self_attn.o_proj"]
