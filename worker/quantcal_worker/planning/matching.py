"""Compares a quantization plan with the modules that vLLM builds for its checkpoint."""

import re
from typing import Final

from quantcal_worker.common.errors import and_more
from quantcal_worker.engine.trial import Trial
from quantcal_worker.model.names import cache_site, site_of
from quantcal_worker.quantization.plan import QuantizationPlan

_OTHER_SETTINGS: Final = "Add the module to quantization.ignore, or try another scheme or format"


def why_unmatched(
    plan: QuantizationPlan, trial: Trial, unserved: tuple[str, ...], *, is_served: bool
) -> str | None:
    """Says what the plan and vLLM disagree on, and what to do.

    `unserved` are the prefixes of the MTP layers that the trial left out. A checkpoint that is
    not served is emulated, and its trial is of the source.
    """
    failed = trial.error if trial.is_conclusive else None
    if trial.sites and (problem := _why_sites_differ(plan, trial, unserved, is_served)):
        return problem
    if not failed:
        return None
    is_of_a_cache = plan.kv_scales and re.search(r"\b[kv]_scale", failed)
    advice = "Remove quantization.kvCache" if is_of_a_cache else _OTHER_SETTINGS
    return f"vLLM could not load the checkpoint: {failed.rstrip('.')}. {advice}"


def _why_sites_differ(
    plan: QuantizationPlan, trial: Trial, unserved: tuple[str, ...], is_served: bool
) -> str | None:
    built = trial.sites
    planned = {site_of(name): name for name in plan.modules if not name.startswith(unserved)}
    caches = [cache_site(*scale) for scale in plan.kv_scales if not scale[0].startswith(unserved)]
    if is_served and (
        plain := [name for site, name in planned.items() if built.get(site) is False]
    ):
        return f"vLLM cannot quantize {and_more(plain)}. Add each to quantization.ignore"

    unknown = [site for site in planned if site not in built]
    quantized = (site for site in built if built[site] and not site.endswith("_cache"))
    unplanned = [site for site in quantized if site not in planned] if is_served else []
    # With no static scale the names need not agree, if vLLM finds a place for every tensor.
    is_renamed = not trial.error and (unplanned or not is_served)
    if unknown and not (is_renamed and set(unknown).isdisjoint(plan.needed_sites)):
        problem = f"vLLM's language model has no {and_more([planned[site] for site in unknown])}"
        if unplanned and not trial.error:
            return (
                f"{problem}, for whose input a static scale is needed. It loads such weights as "
                f"{and_more(unplanned)}. Use a scheme with no static scales, such as fp8-dynamic, "
                "or add each to quantization.ignore"
            )
        return f"{problem}. Add each to quantization.ignore"
    if unplanned and not unknown:
        return (
            f"vLLM would quantize {and_more(unplanned)}, which the checkpoint neither quantizes "
            "nor ignores under a name that vLLM finds. If quantization.ignore has a rule for it, "
            "remove that"
        )
    if missing := [site for site in caches if site not in built]:
        return f"vLLM's language model has no {and_more(missing)}. Remove quantization.kvCache"
    if is_served and not trial.error and (lost := [site for site in caches if not built[site]]):
        return f"vLLM would not load the scale of {and_more(lost)}. Remove quantization.kvCache"
    return None
