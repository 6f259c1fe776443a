"""The CEL rules by which the API server refuses a job before the operator sees it."""

from collections.abc import Collection
from typing import NamedTuple

from pydantic.alias_generators import to_camel

from quantcal_api import pods, schemes, spec
from quantcal_api.base import ApiModel


class Rule(NamedTuple):
    rule: str
    message: str


NAME_FITS_A_LABEL = Rule(
    "self.metadata.name.size() <= 63", "the name must be at most 63 characters long"
)


_RANGELESS_SCHEMES = [name for name, preset in schemes.PRESETS.items() if not preset.needs_ranges]
_NO_STATIC_KV_SCALES = (
    "!has(self.quantization.kvCache)"
    " || !('static' in [self.quantization.kvCache.k, self.quantization.kvCache.v])"
)


def _group_size_rule(scheme: schemes.SchemeName) -> Rule:
    preset, rule = schemes.PRESETS[scheme], f"self.scheme != '{scheme}' || !has(self.groupSize)"
    rule += (
        f" || (self.format in {list(schemes.FORMATS_WITH_SEVERAL_SCHEMES)}"
        " && (has(self.search) || (has(self.overrides) && self.overrides.size() > 0)))"
    )
    if preset.group_sizes:
        sizes, formats = list(preset.group_sizes), preset.grouped_formats
        rule += f" || (self.groupSize in {sizes} && self.format in {formats})"
    return Rule(rule, schemes.group_size_message(scheme))


def _mixing_rule(format_: schemes.FormatName) -> Rule:
    return Rule(
        f"self.format != '{format_}' || {_other_schemes_are_in(schemes.schemes_in(format_))}",
        schemes.mixing_message(format_),
    )


def _other_schemes_are_in(names: object, quantization: str = "self") -> str:
    """`names` is a list, or the text of one in CEL."""
    overrides, search = f"{quantization}.overrides", f"{quantization}.search"
    return (
        f"((!has({overrides}) || {overrides}.all(each, each.scheme in {names}))"
        f" && (!has({search}) || !has({search}.candidates)"
        f" || {search}.candidates.all(each, each == '{schemes.UNQUANTIZED}' || each in {names})))"
    )


MIRRORED: dict[type[ApiModel], list[Rule]] = {
    spec.Model: [
        Rule(
            "!has(self.revision) || self.uri.startsWith('hf://')",
            "revision applies only to hf:// models",
        )
    ],
    spec.Parallelism: [
        Rule(
            "self.dataParallel * self.tensorParallel <= 4096",
            "dataParallel x tensorParallel must be at most 4096",
        ),
        Rule(
            "self.tensorParallel <= self.gpusPerNode || self.placementStrategy != 'STRICT_PACK'",
            "STRICT_PACK needs tensorParallel to be at most gpusPerNode",
        ),
        Rule(
            "self.tensorParallel <= self.gpusPerNode"
            " || self.tensorParallel % self.gpusPerNode == 0",
            "a tensorParallel above gpusPerNode must be a multiple of it",
        ),
    ],
    spec.KvSearch: [
        Rule(
            "self.minMultiplier <= self.maxMultiplier",
            "minMultiplier must not exceed maxMultiplier",
        )
    ],
    spec.KvCalibration: [
        Rule(
            "!has(self.search) || self.granularity != 'none'",
            "search needs a granularity other than none",
        )
    ],
    spec.Quantization: [
        *(
            Rule(
                f"self.scheme != '{scheme}' || self.format in {list(preset.formats)}",
                schemes.format_message(scheme),
            )
            for scheme, preset in schemes.PRESETS.items()
        ),
        Rule(
            f"self.format in {list(schemes.FORMATS_WITH_SEVERAL_SCHEMES)}"
            f" || {_other_schemes_are_in('[self.scheme]')}",
            schemes.mixing_message("fp8"),
        ),
        *map(_mixing_rule, schemes.FORMATS_WITH_SEVERAL_SCHEMES),
        Rule(
            f"!has(self.kvCache) || self.format in {list(schemes.FORMATS_WITH_KV_SCALES)}",
            "this format holds no KV scales: remove kvCache",
        ),
        Rule(
            "!has(self.kvCache) || self.format == 'angelslim'"
            " || !('dynamic' in [self.kvCache.k, self.kvCache.v])",
            "a dynamic kvCache needs the angelslim format",
        ),
        *map(_group_size_rule, schemes.PRESETS),
    ],
    spec.HeldOut: [
        Rule(
            "has(self.uri) || !(has(self.format) || has(self.column))",
            "format and column need a uri",
        )
    ],
    spec.Spec: [
        Rule(
            "!has(self.verification.tensorParallel)"
            " || self.verification.tensorParallel <= self.parallelism.gpusPerNode"
            " || (self.verification.tensorParallel % self.parallelism.gpusPerNode == 0"
            " && self.parallelism.placementStrategy != 'STRICT_PACK')",
            "a verification.tensorParallel above gpusPerNode must be a multiple of it, and "
            "rules out STRICT_PACK",
        ),
        Rule(
            "!has(self.quantization) || !has(self.quantization.search)"
            " || (has(self.dataset) && self.verification.enabled)",
            "quantization.search needs a dataset, and verification",
        ),
        Rule(
            "has(self.dataset) || has(self.calibration.from) || (has(self.quantization)"
            f" && self.quantization.scheme in {_RANGELESS_SCHEMES} && ({_NO_STATIC_KV_SCALES})"
            f" && {_other_schemes_are_in(_RANGELESS_SCHEMES, 'self.quantization')}"
            " && self.calibration.collect != 'all' && !has(self.calibration.kvCache.search)"
            " && !has(self.output.calibrationUri))",
            "dataset is required for static input or KV scales and for calibration artifacts, "
            "unless there is calibration.from",
        ),
        Rule(
            "!has(self.calibration.from) || has(self.quantization)",
            "calibration.from needs quantization",
        ),
        Rule(
            "!has(self.calibration.from) || !has(self.output.calibrationUri)",
            "calibration.from writes no artifacts: remove output.calibrationUri",
        ),
        Rule(
            f"!has(self.quantization) || {_NO_STATIC_KV_SCALES}"
            " || self.calibration.kvCache.granularity != 'none'",
            "quantization.kvCache needs a calibration.kvCache.granularity other than none",
        ),
    ],
    pods.EnvVar: [Rule("has(self.value) != has(self.valueFrom)", "set either value or valueFrom")],
}
"""The CEL equivalents of the models' own validators."""

EDITABLE = (
    "pods",
    "suspend",
    "backoff_limit",
    "provisioning_deadline_seconds",
    "active_deadline_seconds",
    "cleanup_after_seconds",
)
"""The fields of the spec that leave the results alone. Every other one is immutable."""


def _not_local(field: str) -> Rule:
    uri = f"self.{field}"
    return Rule(
        f"!has({uri}) || ({uri}.matches('^[a-z0-9]+://[^/.]') && !{uri}.startsWith('file:'))",
        f"{field} must be like s3://BUCKET/PATH or pvc://CLAIM/PATH:"
        " a local path would be inside a pod, and vanish with it",
    )


def _fields_of(model: type[ApiModel], without: Collection[str]) -> list[str]:
    fields = model.model_fields.items()
    return [field.alias or to_camel(name) for name, field in fields if name not in without]


def _unchanged(path: str) -> str:
    new, old = f"self.{path}", f"oldSelf.{path}"
    return f"has({new}) ? has({old}) && {new} == {old} : !has({old})"


def _verification_unchanged() -> str:
    """Returns the rule that makes `verification` immutable, with one exception.

    The CRD of version 0.1.0 wrote a maxPerplexityIncrease of 0.5 into each job that had none. Such
    a job's own manifest still has none, so that one value may be removed. It may not be added.
    """
    limit = "verification.maxPerplexityIncrease"
    removed = f"!has(self.{limit}) && has(oldSelf.{limit}) && oldSelf.{limit} == 0.5"
    others = _fields_of(spec.Verification, without=["max_perplexity_increase"])
    checks = [_unchanged(f"verification.{field}") for field in others]
    return " && ".join(f"({check})" for check in [*checks, f"({removed}) || ({_unchanged(limit)})"])


def _immutable(field: str) -> Rule:
    return Rule(
        _verification_unchanged() if field == "verification" else _unchanged(field),
        f"{field} cannot be changed: create a job with another name, or delete this one first",
    )


_CLUSTER_ONLY: dict[type[ApiModel], list[Rule]] = {
    spec.Model: [_not_local("uri")],
    spec.Dataset: [_not_local("uri")],
    spec.Calibration: [_not_local("from")],
    spec.HeldOut: [_not_local("uri")],
    spec.Verification: [_not_local("taskPath")],
    spec.Output: [_not_local("uri"), _not_local("calibrationUri"), _not_local("modelUri")],
    spec.Spec: [_immutable(field) for field in _fields_of(spec.Spec, without=EDITABLE)],
}


def rules_for(model: type[ApiModel]) -> list[Rule]:
    return MIRRORED.get(model, []) + _CLUSTER_ONLY.get(model, [])
