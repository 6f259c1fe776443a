"""vLLM judges a class that no family has tested while the job is planned."""

import pytest
import torch

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.stages.check import check
from tests.support import breaking
from tests.support.jobs import load_spec
from tests.support.models import configure, write_tiny_model
from tests.support.strangers import write_stranger_job


def mistral(folder, edit=None, **settings):
    source = write_tiny_model(folder / "source", "llama", edit=edit)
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
    message = refusal(mistral(tmp_path, architectures=["NovelForCausalLM"]))
    assert message.endswith("['NovelForCausalLM'] are not supported for now.")


def test_a_tensor_that_vllm_needs_is_named(tmp_path):
    source = mistral(tmp_path, breaking.without("1.post_attention_layernorm"))
    assert "layers.1.post_attention_layernorm.weight" in refusal(source)


def test_a_draft_that_vllm_lacks_must_be_ignored_and_is_not_calibrated(tmp_path):
    def add_draft(tensors):
        tensors["model.layers.2.mlp.down_proj.weight"] = torch.ones(128, 256).bfloat16()

    source = mistral(tmp_path, add_draft, num_nextn_predict_layers=1)
    job = planned(source)
    assert not job.plan.engine.mtp
    assert not job.plan.verification.baseline.draft
    assert "generic adapter" in job.layout.plan.remarks[-1]
    assert not [note for note in job.plan.notes if "unchecked" in note]
