"""What each modern family must pass, as a test class that the tiers fill in with families."""

import re

import pytest
import torch
from PIL import Image

from tests.support import reference, serving
from tests.support.checkout import ROOT
from tests.support.jobs import LENGTHS, report_in, run_here, write_job
from tests.support.modern import MODERN, dequantized, write_modern_model
from tests.support.processors import SPECIAL_IDS
from tests.support.rows import token_rows, write_rows

SCHEMES = {"fp8-static": 0.08, "w4a16": 0.3}
"""Each scheme, and a KL divergence that a tiny model stays under. Unrelated ones are near 1."""
MORE_ON_A_GPU = {("gemma4_edge", "fp8-static"): 0.01}
"""In float32 its KL is 0.074. A GPU adds 0.005 for bfloat16, and also rounds queries to FP8."""
WITH_DRAFT = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe", "nemotron_h_latent")
ROW_SEEDS = {"qwen3_next": 5}
"""The usual rows have a token for which two experts all but tie. One gives a range 19% wider."""


def text_rows(lengths, seed=0):
    return [[max(token, SPECIAL_IDS) for token in row] for row in token_rows(lengths, seed)]


class FamilyRuns:
    """A family's tiny source, and its whole run under each scheme, which is made once."""

    def __init__(self, family, folder, **sections):
        self.family, self._folder = family, folder
        self.rows = text_rows(LENGTHS, ROW_SEEDS.get(family, 0))
        self.device = sections.get("engine", {}).get("device", "cpu")
        self.serving_arguments = sections.get("verification", {}).get("args", {})
        self.source = write_modern_model(folder / "source", family)
        self.plain = dequantized(self.source, folder / "plain") if "fp" in family else self.source
        self._sections, self._outputs = sections, {}

    def output(self, scheme):
        if scheme not in self._outputs:
            has_kv_scales = scheme == "fp8-static" and self.family != "deepseek_v32"
            kv_scales = {"kvCache": {}} if has_kv_scales else {}
            self._outputs[scheme] = self.run(scheme, {"scheme": scheme} | kv_scales)
        return self._outputs[scheme]

    def run(self, name, quantization, **sections):
        rows = write_rows(self._folder / "rows.jsonl", self.rows)
        held_out = write_rows(self._folder / "held-out.jsonl", text_rows([200] * 3, seed=1))
        verification = {"dataset": {"uri": str(held_out), "samples": 3}}
        if "mxfp4" in self.family:
            verification["args"] = {"moe_backend": "marlin"}
        usual = {
            "engine": {"device": "cpu", "maxBatchedTokens": 256},
            "calibration": {"kvCache": {"granularity": "per-tensor"}},
            "quantization": quantization,
            "verification": verification,
        }
        for section, fields in (*self._sections.items(), *sections.items()):
            usual[section] = usual.get(section, {}) | fields
        return run_here(write_job(self._folder / name, self.source, rows, **usual))


class FamilyChecks:
    """The module of a subclass supplies the fixture `runs`."""

    @pytest.mark.parametrize("scheme", SCHEMES)
    def test_a_whole_run_is_served_and_published(self, runs, scheme):
        output = runs.output(scheme)
        report = report_in(output)
        assert (output / "model" / "config.json").exists()
        assert report["served"]
        more = MORE_ON_A_GPU.get((runs.family, scheme), 0) if runs.device == "cuda" else 0
        assert 0 < report["kl"] < SCHEMES[scheme] + more
        if runs.family in WITH_DRAFT:
            assert 0 < report["draft"]["kl"] < 2 * SCHEMES[scheme]

    def test_ranges_and_counts_agree_with_transformers(self, runs):
        output = runs.output("fp8-static")
        seen = reference.observe(runs.plain, runs.rows)
        stored, counts = reference.stored_ranges(output), reference.stored_counts(output)
        # transformers has no MTP layers of this kind.
        stored = {key: bounds for key, bounds in stored.items() if not key.startswith("mtp.")}
        if "mxfp4" in runs.family:
            seen = {key: pieces for key, pieces in seen.items() if ".experts." not in key}
        expected = reference.ranges(seen)
        if runs.device == "cpu" and "fp" not in runs.family:
            reference.assert_ranges_agree(stored, expected, tolerance=1e-4)
            assert {key: counts[key] for key in stored} == reference.token_counts(seen)
            return
        # In bfloat16 a few tokens go to other experts.
        assert sorted(stored) == sorted(expected)
        plain = [key for key in expected if ".experts." not in key]
        pairs = [{key: each[key] for key in plain} for each in (stored, expected)]
        reference.assert_ranges_agree(*pairs, tolerance=0.15)

    @pytest.mark.parametrize("scheme", SCHEMES)
    def test_transformers_loads_the_checkpoint(self, runs, scheme, monkeypatch):
        if "mxfp4" in runs.family:
            pytest.skip("transformers has no loader for MXFP4 experts in compressed-tensors")
        inputs = {"input_ids": torch.tensor(text_rows([64], seed=2))}
        exact = _logprobs(reference.load(runs.plain), inputs)
        if runs.family in ("gemma4_moe", "qwen3_vl_moe"):
            _follow_the_manual(monkeypatch)
        model, found = reference.load(runs.output(scheme) / "model", output_loading_info=True)
        assert not found["missing_keys"]
        assert _divergence(exact, _logprobs(model, inputs)) < SCHEMES[scheme]

    @pytest.mark.parametrize("scheme", SCHEMES)
    def test_vllm_serves_the_checkpoint_with_its_tower(self, runs, scheme):
        if not MODERN[runs.family].processor:
            pytest.skip("the family has no tower")
        folder = runs.output(scheme) / "model"
        kl = image_divergence(folder, runs.plain, runs.device, **runs.serving_arguments)
        assert kl < 2 * SCHEMES[scheme]


def _follow_the_manual(monkeypatch):
    """Runs the lines of docs/models.md that tell transformers how to stack experts."""
    from transformers import conversion_mapping

    # The built-in rules are made again at their next use.
    monkeypatch.setattr(conversion_mapping, "_checkpoint_conversion_mapping_cache", None)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)
    exec(code, {})


def image_divergence(folder, source, device, **arguments):
    """Compares stock vLLM on the checkpoint with transformers on the source, after an image."""
    from transformers import AutoProcessor
    from vllm import SamplingParams

    processor = AutoProcessor.from_pretrained(source)
    parts = [{"type": "image"}, {"type": "text", "text": "What is in the picture?"}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}])
    image = Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 20).convert("RGB")
    inputs = processor(text=[text], images=[[image]], return_tensors="pt").to(torch.float32)
    exact = _logprobs(reference.load(source), inputs)[-16:]

    arguments |= {"limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 0}}
    arguments |= {"max_model_len": 1024, "max_num_batched_tokens": 1024, "max_logprobs": -1}
    with serving.serve(folder, device, skip_tokenizer_init=False, **arguments) as llm:
        modules = serving.engine_models(llm)["model"].named_modules()
        in_tower = [each for name, each in modules if re.search("vis|projector|connector", name)]
        assert {p.dtype.itemsize for each in in_tower for p in each.parameters()} <= {2, 4}
        settings = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
        prompt = {"prompt": text, "multi_modal_data": {"image": image}}
        (output,) = llm.generate(prompt, settings, use_tqdm=False)
    tables = output.prompt_logprobs[-15:]
    served = torch.tensor([[table[token].logprob for token in sorted(table)] for table in tables])
    return _divergence(exact[:-1], served)


def _logprobs(model, inputs):
    with torch.no_grad():
        return model(**inputs).logits[0].float().log_softmax(-1)


def _divergence(exact, found):
    return float((exact.exp() * (exact - found)).sum(-1).mean())
