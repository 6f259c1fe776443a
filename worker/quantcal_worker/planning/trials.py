"""Tries a model whose class no family has tested in vLLM, and refuses what an engine would."""

import json
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_api.stages import runs_model
from quantcal_worker.common import progress
from quantcal_worker.common.errors import StageError
from quantcal_worker.engine.arguments import to_try
from quantcal_worker.engine.trial import Trial, run_trial
from quantcal_worker.model.config import CONFIG
from quantcal_worker.model.source import SourceModel
from quantcal_worker.model.tied_head import EMBEDDING, HEAD, head_is_the_embedding
from quantcal_worker.plan.types import ImageInputs, Plan
from quantcal_worker.planning.matching import why_unmatched
from quantcal_worker.quantization.layout import Layout
from quantcal_worker.storage.tensor_stream import DTYPES, TensorMeta


def needs_trials(spec: Spec, source: SourceModel) -> bool:
    return runs_model(spec) and not source.config.is_tested_architecture


def check_source(spec: Spec, source: SourceModel, images: ImageInputs | None = None) -> Trial:
    """Refuses a source that vLLM cannot load. With `images`, it must load the tower too."""
    progress.say("Trying the model in vLLM without its weights, as its class is not a tested one")
    trial = _try_source(spec, source, draft=False, images=images)
    if trial.error and trial.is_conclusive:
        text = trial.error
        if "trust_remote_code" in text:
            text = "it comes with Python code of its own, which needs model.trustRemoteCode"
        raise StageError(Cause.INVALID_MODEL, f"vLLM cannot load {source.uri}: {text}")
    return trial


def why_no_draft(spec: Spec, source: SourceModel) -> str | None:
    """Says why vLLM cannot load the MTP layer that the config and the tensors have."""
    trial = _try_source(spec, source, draft=True)
    error = trial.error if trial.is_conclusive else None
    if error and spec.calibration.mtp == "auto":
        progress.warn(f"the MTP layer is not calibrated, since vLLM cannot load it: {error}")
    return error


def check_job(
    spec: Spec, source: SourceModel, plan: Plan, layout: Layout | None, plain: Trial
) -> list[str]:
    """Refuses a checkpoint that vLLM's model does not match. Returns notes on what is unchecked.

    `plain` is what `check_source` found with no draft and no tower.
    """
    engines = [plan.engine_settings, plan.verification and plan.verification.baseline]
    images = next((engine.images for engine in engines if engine and engine.images), None)
    trials = [check_source(spec, source, images) if images else plain]
    if layout and plain.sites:
        draft = plan.verification.baseline.draft if plan.verification else plan.coverage.mtp
        trials.append(_check_checkpoint(spec, layout, draft, images))
    return [
        "it is unchecked whether vLLM can load this model. A trial with no GPU and no weights "
        f"ended in {error}"
        for error in [trial.error for trial in trials if trial.error][:1]
    ]


def _check_checkpoint(spec: Spec, layout: Layout, draft: bool, images: ImageInputs | None) -> Trial:
    source, quantization = layout.source, layout.plan
    is_served = not layout.format.unknown_to_vllm(quantization)
    if is_served:
        extra = layout.format.engine_arguments(quantization)
        trial = _try(spec, source, *_planned_checkpoint(layout), draft, images, extra)
    else:
        trial = _try_source(spec, source, draft=draft, images=images)
    unserved = source.config.draft_prefixes(except_served=draft)
    if problem := why_unmatched(quantization, trial, unserved, is_served=is_served):
        raise StageError(
            Cause.INVALID_MODEL, f"{source.uri} cannot be quantized as planned: {problem}"
        )
    return trial


def _planned_checkpoint(layout: Layout) -> tuple[dict[str, Any], dict[str, TensorMeta]]:
    """Returns its config and tensors, with KV scales by tensor: calibration counts the heads."""
    plan, format_ = layout.plan, layout.format
    tensors = {name: meta for each in layout.shards for name, meta in layout.tensors(each).items()}
    tensors |= dict.fromkeys(layout.kv_scale_names, TensorMeta(DTYPES["F32"], (1,)))
    by_tensor = plan.replace(kv_cache=dict.fromkeys(plan.kv_cache, "per-tensor"))
    return layout.config | format_.config(by_tensor), tensors


def _try_source(
    spec: Spec, source: SourceModel, *, draft: bool, images: ImageInputs | None = None
) -> Trial:
    tensors = None if spec.engine.dummy_weights else _source_tensors(source)
    return _try(spec, source, source.config.document, tensors, draft, images, {})


def _source_tensors(source: SourceModel) -> dict[str, TensorMeta]:
    """Returns the tensors as our loaders hand them to vLLM."""
    stored = source.tensors
    if source.config.family.needs_unstacking(stored):
        stored = source.unstacked
    if head_is_the_embedding(source.config, stored):
        stored = {EMBEDDING: stored[HEAD]} | stored
    return {name: TensorMeta(DTYPES[each.dtype], each.shape) for name, each in stored.items()}


def _try(
    spec: Spec,
    source: SourceModel,
    config: dict[str, Any],
    tensors: dict[str, TensorMeta] | None,
    draft: bool,
    images: ImageInputs | None,
    extra: dict[str, Any],
) -> Trial:
    with TemporaryDirectory() as name:
        folder = Path(name)
        _link(source.fetch(weights=False), folder, source.non_weight_files)
        (folder / CONFIG).write_text(json.dumps(config))
        return run_trial(to_try(spec, folder, images, draft=draft) | extra, tensors)


def _link(source: Path, folder: Path, names: Iterable[str]) -> None:
    for name in {name.partition("/")[0] for name in names}:
        (folder / name).symlink_to(source.absolute() / name)
