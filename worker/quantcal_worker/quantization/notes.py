"""Builds the warnings about skipped algorithms and weights that stay in 16 bits.

`quantcal plan` and the report show these notes. They name modules by pattern, not one by one.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Final

from quantcal_api.schemes import PRESETS
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.names import attention_blocks, experts_of, layer_of, pattern_of, site_of
from quantcal_worker.plan.types import Plan
from quantcal_worker.quantization.algorithms.gptq import ENOUGH_TOKENS
from quantcal_worker.quantization.formats import FORMATS
from quantcal_worker.quantization.plan import FusedModule, QuantizationPlan, SmoothingMapping
from quantcal_worker.quantization.selection import Selection
from quantcal_worker.quantization.smoothing_mappings import Unsmoothed
from quantcal_worker.statistics.channel_file import ChannelFile
from quantcal_worker.statistics.channels import block_width
from quantcal_worker.storage.safetensors import StoredTensor

_Tensors = Mapping[str, StoredTensor]

_EMBEDDING: Final = re.compile(
    r"(^|\.)(embed_(tokens\w*|positions|in)|\w*embeddings?|wte|wpe)\.\w+$"
)
_NARROW_BLOCK: Final = 16
"""In a narrower block, a channel has few others to make up for its error."""


def on_idle_rules(selection: Selection) -> Iterator[str]:
    for rule in selection.idle_rules:
        yield f"quantization.ignore: {rule} matches no linear module"
    for rule in selection.idle_overrides:
        yield (
            f"quantization.overrides: {rule} matches no module that can be quantized, and that "
            "`ignore` and earlier overrides leave"
        )


def on_skipped_algorithms(
    plan: QuantizationPlan,
    config: ModelConfig,
    places: Iterable[SmoothingMapping | Unsmoothed],
) -> Iterator[str]:
    for group in plan.groups:
        static = PRESETS[group.preset].scheme.static_input
        if static and not group.scheme.static_input:
            yield (
                f"the loader cannot serve static {static.dtype.name} experts, so their inputs are "
                "dynamic"
            )
    if "smoothing" in plan.techniques and not config.smoothing_rules:
        yield f"nothing is smoothed: no safe place for smoothing is known in {config.model_type}"
    by_reason = defaultdict[str, list[str]](list)
    for place in places:
        if isinstance(place, Unsmoothed):
            by_reason[place.reason] += place.balance_layers
    for reason, names in by_reason.items():
        yield f"smoothing skips {_patterns(names)}: {reason}"


def on_experts_products(plan: QuantizationPlan) -> Iterator[str]:
    downs = [module.name for module in plan.calibrated_modules if _is_expert_down(module)]
    if "errorFeedback" in plan.techniques and downs:
        yield (
            f"errorFeedback skips {_patterns(downs)}: the products of input channels are not kept "
            "for each expert"
        )


def on_unquantized_weights(
    selection: Selection, config: ModelConfig, tensors: _Tensors
) -> Iterator[str]:
    outside = [
        name
        for name in _unasked_linears(selection)
        if not (layer_of(name) or config.family.stays_unquantized(name))
    ]
    if outside:
        yield f"these linear weights stay in 16 bits, being outside `layers`: {_patterns(outside)}"
    if selection.kept_experts and config.family.keeps_experts and not config.has_mxfp4_experts:
        yield (
            "the routed experts keep their 16 bits, and they are most of the model: only a source "
            "with MXFP4 experts gives a small checkpoint"
        )
    unknown = [
        name.removesuffix(".weight")
        for name in selection.unrecognized
        if tensors[name].dtype.startswith(("F", "BF")) and not _EMBEDDING.search(name)
    ]
    if unknown:
        yield f"these weights are not known to be linear, and keep 16 bits: {_patterns(unknown)}"


def on_other_loaders(plan: QuantizationPlan, config: ModelConfig) -> Iterator[str]:
    of_experts = {module.scheme for name, module in plan.modules.items() if experts_of(name)}
    if len(of_experts) > 1:
        yield "transformers cannot load this checkpoint, as its routed experts have several schemes"
    elif any(scheme.weights.strategy == "tensor_group" for scheme in of_experts):
        yield (
            "transformers cannot load this checkpoint: with no error, it leaves out the global "
            "scales of NVFP4 experts"
        )
    if config.has_mxfp4_experts:
        yield "only vLLM reads MXFP4 experts in this format, with the job's moe_backend"
    if config.experts and config.family.transformers_needs_stacks:
        yield (
            "vLLM needs these experts one by one, and transformers leaves such experts random "
            "unless it is told how to stack them: see quantcal's docs/models.md"
        )


def on_design(selection: Selection, config: ModelConfig) -> list[str]:
    kept = list(filter(config.family.stays_unquantized, _unasked_linears(selection)))
    notes = [f"these linear weights stay in 16 bits by design: {_patterns(kept)}"] if kept else []
    if not (config.is_tested or config.family.smoothing):
        notes.append(
            f"{config.model_type} is not a tested family, so the generic adapter finds its modules "
            "by their names. It has everything but smoothing"
        )
    return notes


def on_draft(
    plan: QuantizationPlan, selection: Selection, config: ModelConfig, tensors: _Tensors
) -> Iterator[str]:
    drafts = config.draft_prefixes()
    # Nothing else keeps a quantizable module in 16 bits unasked.
    rangeless = list(filter(config.family.is_quantizable, selection.unasked))
    has_draft = any(name.startswith(drafts) for name in tensors)
    if has_draft and (reason := FORMATS[plan.format].why_draft_unloadable(config.family)):
        yield f"vLLM can serve the checkpoint only without its MTP layer: {reason}"
    if has_draft and not plan.quantizes(drafts):
        why = ": it is not calibrated, and static scales need its ranges" if rangeless else ""
        yield f"the MTP layer keeps its 16-bit weights{why}"
    elif rangeless:
        yield f"these MTP weights stay in 16 bits, not being calibrated: {_patterns(rangeless)}"
    if plan.techniques and plan.quantizes(plan.uncalibrated):
        yield (
            "the MTP layer is not calibrated, so its weights are rounded to nearest, without "
            f"{' or '.join(plan.techniques)}"
        )
    if 0 < len(dict(plan.kv_scales)) < len(attention_blocks(tensors)):
        yield "the MTP layer is not calibrated, and gets no KV scales"


def on_tensor_parallel(plan: QuantizationPlan) -> Iterator[str]:
    if lost := [size for size, obstacle in plan.tp_obstacles.items() if obstacle]:
        sizes, why = " or ".join(map(str, lost)), plan.tp_obstacles[lost[0]]
        yield f"TP={sizes} cannot serve the checkpoint. At {lost[0]}, {why}"


def on_planned_statistics(
    plan: QuantizationPlan, job_plan: Plan, tensors: _Tensors
) -> Iterator[str]:
    """Says what the statistics that the job will collect are too few or too narrow for."""
    widths = {}
    for module in _with_hessian_blocks(plan):
        inputs = tensors[f"{module.members[0]}.weight"].shape[1]
        if module.name.endswith((".o_proj", ".out_proj", ".down_proj")):
            inputs = max(1, inputs // job_plan.engine.tensor_parallel)
        widths[module.name] = block_width(inputs)
    yield from _on_hessian_blocks(sum(unit.moment_rows() for unit in job_plan.units), widths)


def on_stored_statistics(plan: QuantizationPlan, channels: ChannelFile) -> Iterator[str]:
    """Says the same of the statistics in `calibration.from`, from one site of each pattern."""
    yield from on_missing_channels(plan, channels)
    names = [each.name for each in _with_hessian_blocks(plan) if site_of(each.name) in channels]
    tokens, widths = ENOUGH_TOKENS, {}
    for pattern, site in {pattern_of(name): site_of(name) for name in names}.items():
        stats = channels.read(site)
        tokens = min(tokens, int(stats.tokens.sum()))
        widths[pattern] = 1 if stats.hessian_blocks is None else stats.hessian_blocks.shape[1]
    yield from _on_hessian_blocks(tokens, {name: widths[pattern_of(name)] for name in names})


def on_missing_channels(plan: QuantizationPlan, channels: ChannelFile) -> Iterator[str]:
    """Names the calibrated modules of which the statistics hold no channels after all."""
    modules = plan.calibrated_modules if plan.techniques else []
    missing = [module.name for module in modules if site_of(module.name) not in channels]
    result = f"weights are rounded to nearest, without {' or '.join(plan.techniques)}"
    if 0 < len(missing) < len(modules):
        yield f"there are no channel statistics of {_patterns(missing)}, so their {result}"
    elif missing:
        yield (
            f"there are no channel statistics, so {result}. A job with `calibration.collect: all` "
            "collects them"
        )


def _on_hessian_blocks(tokens: int, widths: Mapping[str, int]) -> Iterator[str]:
    if widths and tokens < ENOUGH_TOKENS:
        yield (
            f"errorFeedback is weakened: its statistics cover {tokens:,} tokens, and it fades out "
            f"below {ENOUGH_TOKENS:,}"
        )
    if narrow := {name: width for name, width in widths.items() if width < _NARROW_BLOCK}:
        yield (
            f"errorFeedback does little or nothing in {_patterns(narrow)}: the inputs on each GPU "
            f"divide only into blocks of {max(narrow.values())} or fewer channels"
        )


def _with_hessian_blocks(plan: QuantizationPlan) -> list[FusedModule]:
    modules = plan.calibrated_modules if "errorFeedback" in plan.techniques else []
    return [module for module in modules if not _is_expert_down(module)]


def _is_expert_down(module: FusedModule) -> bool:
    return bool(experts_of(module.name)) and module.name.endswith(".down_proj")


def _unasked_linears(selection: Selection) -> list[str]:
    """An embedding under another name than `embed_tokens` has a linear weight's shape."""
    return [name for name in selection.unasked if not _EMBEDDING.search(f"{name}.weight")]


def _patterns(names: Iterable[str]) -> str:
    """Returns a list such as `lm_head, mlp.gate (58)`. A pattern's only module is named in full."""
    names = list(names)
    examples = {pattern_of(name): name for name in names}
    return ", ".join(
        f"{pattern} ({count:,})" if count > 1 else examples[pattern]
        for pattern, count in Counter(map(pattern_of, names)).items()
    )
