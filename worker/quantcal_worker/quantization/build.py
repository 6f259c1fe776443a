"""Builds the quantization plan from the spec and the source's headers, or refuses the job."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

from quantcal_api.outcome import Cause
from quantcal_api.schemes import PRESETS, CandidateName, ModuleKind, QuantizationScheme, SchemeName
from quantcal_api.spec import Quantization
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.families.base import Family
from quantcal_worker.model.names import attention_blocks, experts_of, kind_of, whole_module
from quantcal_worker.model.source import SourceModel
from quantcal_worker.model.weights import WeightReader
from quantcal_worker.plan.types import CollectedStats
from quantcal_worker.quantization import notes, tp_compat
from quantcal_worker.quantization.algorithms import ALGORITHMS
from quantcal_worker.quantization.formats import FORMATS
from quantcal_worker.quantization.formats.base import Format
from quantcal_worker.quantization.plan import (
    FusedModule,
    KvStrategy,
    QuantizationPlan,
    ScaleObserver,
    SmoothingMapping,
    config_groups,
)
from quantcal_worker.quantization.selection import Selection, select_modules
from quantcal_worker.quantization.smoothing_mappings import find_mappings


def build_plan(
    quantization: Quantization,
    source: SourceModel,
    collected: CollectedStats,
    expert_parallel: bool = False,
    chosen: Mapping[str, CandidateName] | None = None,
) -> QuantizationPlan:
    """`chosen` has the schemes that a search gives modules."""
    config, format_ = source.config, FORMATS[quantization.format]
    tensors = WeightReader.of(source).tensors
    uncalibrated = config.draft_prefixes(except_served=collected.mtp)
    selection = select_modules(quantization, config.family, tensors, uncalibrated, chosen or {})
    techniques = _Techniques.of(quantization, dict.fromkeys(selection.schemes.values()), collected)
    sized = selection.quantized | selection.searched
    widths = {name: tensors[f"{members[0]}.weight"].shape[1] for name, members in sized.items()}
    modules = list(_assign(quantization, selection, widths, techniques.applied))
    places = []
    if "smoothing" in techniques.applied and (rules := config.smoothing_rules):
        gaining = {each.name for each in modules if not PRESETS[each.preset].has_fp8_weights}
        found = find_mappings(rules, tensors, modules, selection.ignored)
        places = [place for place in found if not gaining.isdisjoint(place.balance_layers)]
    kv_cache = _kv_strategies(quantization, collected)

    plan = QuantizationPlan(
        format=quantization.format,
        groups=config_groups(modules),
        algorithm_versions={m.algorithm: ALGORITHMS[m.algorithm].VERSION for m in modules},
        ignored=selection.ignored,
        ignore_list=selection.ignore_list,
        searched=list(
            dict.fromkeys(
                whole_module(n)
                for n in selection.searched
                if not n.startswith(config.draft_prefixes())
            )
        ),
        aliases=_aliases(config.family, selection.quantized),
        kept_experts=selection.kept_experts,
        has_mxfp4_experts=config.has_mxfp4_experts,
        smoothing=[place for place in places if isinstance(place, SmoothingMapping)],
        techniques=techniques.applied,
        uncalibrated=uncalibrated,
        kv_cache=kv_cache,
        kv_scales=_kv_scales(quantization, source, tensors, kv_cache, uncalibrated),
        tp_obstacles=tp_compat.obstacles(config, tensors, modules, format_, expert_parallel),
    )
    _check_loadable(plan, quantization, source, tensors)
    warnings = [
        *notes.on_idle_rules(selection),
        *techniques.warnings,
        *notes.on_skipped_algorithms(plan, config, places),
        *notes.on_unquantized_weights(selection, config, tensors),
        *notes.on_draft(plan, selection, config, tensors),
        *notes.on_tensor_parallel(plan),
        *notes.on_other_loaders(plan, config),
    ]
    return plan.replace(warnings=warnings, remarks=notes.on_design(selection, config))


@dataclass(frozen=True)
class _Techniques:
    """What becomes of the spec's `smoothing`, `clipping` and `errorFeedback`."""

    applied: list[str]
    warnings: list[str]

    @classmethod
    def of(
        cls, quantization: Quantization, schemes: Collection[SchemeName], collected: CollectedStats
    ) -> "_Techniques":
        not_fp8 = [name for name in schemes if not PRESETS[name].has_fp8_weights]
        narrowest = min(PRESETS[name].scheme.weights.dtype.num_bits for name in schemes)
        helps = {"smoothing": bool(not_fp8), "clipping": narrowest < 8, "errorFeedback": True}
        values, given = quantization.model_dump(), quantization.model_dump(exclude_unset=True)
        applied = [name for name in helps if values[name] and helps[name]]
        warnings = []
        if useless := [name for name in helps if given.get(name) and not helps[name]]:
            warnings.append(f"{' with '.join(schemes)} has no use for {' or '.join(useless)}")
        if applied and (reason := FORMATS[quantization.format].ROUNDS_TO_NEAREST):
            warnings.append(
                f"the {quantization.format} format rounds to nearest {reason}, without "
                f"{' or '.join(applied)}"
            )
            applied = []
        if applied and collected.is_empty:
            # FP8 loses little by being rounded to the nearest, and other types may lose much.
            if not_fp8:
                raise StageError(
                    Cause.INVALID_SPEC,
                    f"{not_fp8[0]} needs a dataset for its {' and '.join(applied)}. Add "
                    f"one, or round to nearest with {', '.join(f'{n}: false' for n in applied)} "
                    "in `quantization`",
                )
            warnings.append(
                "the job has no dataset, so weights are rounded to nearest, without "
                f"{' or '.join(applied)}"
            )
            applied = []
        return cls(applied, warnings)


def _assign(
    quantization: Quantization,
    selection: Selection,
    widths: Mapping[str, int],
    techniques: list[str],
) -> Iterator[FusedModule]:
    schemes: dict[tuple[SchemeName, ModuleKind], QuantizationScheme] = {}
    algorithm = "gptq" if "errorFeedback" in techniques else "rtn"
    for name, members in selection.quantized.items():
        preset = selection.schemes[name]
        if (key := (preset, kind_of(name))) not in schemes:
            own = {
                each: n
                for each, n in widths.items()
                if each in selection.searched or selection.schemes[each] == preset
            }
            schemes[key] = _scheme(quantization, *key, own)
        is_clipped = "clipping" in techniques and schemes[key].weights.dtype.num_bits < 8
        observer: ScaleObserver = "mse" if is_clipped else "minmax"
        yield FusedModule(name, members, schemes[key], observer, algorithm, preset)


def _scheme(
    quantization: Quantization, preset_name: SchemeName, kind: ModuleKind, widths: Mapping[str, int]
) -> QuantizationScheme:
    """The default group is the widest that divides the input of each module that may have it."""
    preset = PRESETS[preset_name]
    scheme = preset.scheme_for(quantization.format, kind)
    if scheme.weights.strategy != "group" or scheme.weights.group_size:
        return scheme
    fitting = [size for size in preset.group_sizes if all(n % size == 0 for n in widths.values())]
    default = max(fitting, default=min(preset.group_sizes))
    size = quantization.group_size or default
    if size not in fitting:
        name = next(name for name, width in widths.items() if width % size)
        advice = f"use a groupSize of {fitting[0]}" if fitting else "add it to quantization.ignore"
        raise StageError(
            Cause.INVALID_SPEC,
            f"groups of {size} do not divide the {widths[name]} inputs of {name}: {advice}",
        )
    return scheme.replace(weights=scheme.weights.replace(group_size=size))


def _aliases(family: Family, modules: Iterable[str]) -> dict[str, tuple[str, ...]]:
    examples = {whole_module(name): name for name in modules}
    known = {whole: family.loader_names(name) for whole, name in examples.items()}
    return {whole: names for whole, names in known.items() if names != (whole,)}


def _kv_strategies(quantization: Quantization, collected: CollectedStats) -> dict[str, KvStrategy]:
    if (asked := quantization.kv_cache) is None:
        return {}
    measured: KvStrategy = "per-head" if collected.kv_granularity == "per-head" else "per-tensor"
    return {
        "k": "dynamic" if asked.k == "dynamic" else asked.k_granularity or measured,
        "v": "dynamic" if asked.v == "dynamic" else asked.v_granularity or measured,
    }


def _kv_scales(
    quantization: Quantization,
    source: SourceModel,
    tensors: Iterable[str],
    strategies: Mapping[str, KvStrategy],
    uncalibrated: tuple[str, ...],
) -> list[tuple[str, str]]:
    """Every attention block gets its scales, whether or not its weights are quantized."""
    if not (sides := [side for side, strategy in strategies.items() if strategy != "dynamic"]):
        return []
    blocks = attention_blocks(tensors)
    if not FORMATS[quantization.format].NEEDS_EVERY_KV_SCALE:
        blocks = [block for block in blocks if not block.startswith(uncalibrated)]
    if source.config.has_latent_attention:
        obstacle = "uses MLA, whose KV scale vLLM does not load from a checkpoint"
    elif not blocks:
        obstacle = "has no self_attn modules to hold KV scales"
    elif _misnames_draft_scales(quantization, source.config, blocks):
        obstacle = f"has an MTP layer for which vLLM cannot read {quantization.format}'s KV scales"
    elif any(block.startswith(uncalibrated) for block in blocks):
        obstacle = (
            "has an attention block that is not calibrated, such as MTP's, and would get no scale"
        )
    else:
        return [(block, side) for block in blocks for side in sides]
    raise StageError(Cause.INVALID_MODEL, f"{source.uri} {obstacle}: remove quantization.kvCache")


def _misnames_draft_scales(
    quantization: Quantization, config: ModelConfig, blocks: Iterable[str]
) -> bool:
    has_own_names = FORMATS[quantization.format].KV_TENSOR != Format.KV_TENSOR
    has_draft = any(block.startswith(config.draft_prefixes()) for block in blocks)
    return has_own_names and has_draft and not config.family.draft_renames_kv_scales


def _check_loadable(
    plan: QuantizationPlan, quantization: Quantization, source: SourceModel, tensors: Container[str]
) -> None:
    if unsupported_reason := FORMATS[plan.format].unsupported_reason(plan, source.config.family):
        raise StageError(Cause.INVALID_SPEC, f"the {plan.format} format {unsupported_reason}")
    if plan.has_mxfp4_experts and not FORMATS[plan.format].HOLDS_MXFP4_EXPERTS:
        raise StageError(
            Cause.INVALID_SPEC,
            f"the {plan.format} format cannot hold the MXFP4 experts of {source.uri}: use "
            "compressed-tensors",
        )
    for name, module in plan.modules.items():
        strategy = module.scheme.weights.strategy
        if reason := source.config.family.why_unloadable(name, strategy, plan.format):
            raise StageError(Cause.INVALID_SPEC, f"vLLM could not load {name}: {reason}")
        has_bias = f"{module.members[0]}.bias" in tensors
        if has_bias and module.scheme.weights.scale_dtype and experts_of(name):
            raise StageError(
                Cause.INVALID_SPEC,
                f"vLLM has no {module.preset} kernel for experts with biases, such as "
                f"{name}: choose another scheme, or add `experts` to quantization.ignore",
            )
    if not plan.tensor_parallel_sizes:
        raise StageError(
            Cause.INVALID_SPEC,
            f"no engine could load {' with '.join(quantization.schemes)} of this model, even on "
            f"one GPU: {plan.tp_obstacles[1]}. Choose another scheme, or ignore such modules",
        )
