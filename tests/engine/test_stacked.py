"""Some sources are saved as transformers holds them in memory, which vLLM cannot read itself."""

import shutil

from tests.engine.comparing import statistics_files
from tests.support.jobs import SEARCH, run_here, write_job
from tests.support.models import stack_experts, write_tiny_model

IN_MEMORY = {
    ".router.gate.": ".gate.",
    ".expert_bias": ".e_score_correction_bias",
    ".shared_mlp.": ".shared_experts.",
}


def stack(tensors):
    stack_experts(tensors, "experts.gate_up_proj", "experts.down_proj")
    for published, in_memory in IN_MEMORY.items():
        for name in [name for name in tensors if published in name]:
            tensors[name.replace(published, in_memory)] = tensors.pop(name)


def test_stacked_experts_give_the_statistics_of_separate_ones(tmp_path, rows, output):
    source = write_tiny_model(tmp_path / "m[1]", "hy3", edit=stack)
    # Left to itself, vLLM would load m1, or the files of Mistral's format.
    other = write_tiny_model(tmp_path / "m1", "hy3", seed=1, edit=stack)
    shutil.copy(other / "model.safetensors", source / "consolidated.safetensors")
    (source / "params.json").write_text("{}")
    calibration = {"kvCache": {"granularity": "per-head", "search": SEARCH}}
    quantization = {"scheme": "fp8-static", "kvCache": {}}
    job = write_job(tmp_path, source, rows, calibration=calibration, quantization=quantization)
    assert statistics_files(run_here(job)) == statistics_files(output("hy3", "per-head"))
