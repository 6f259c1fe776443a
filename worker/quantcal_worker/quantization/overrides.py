"""Gives modules the schemes of `quantization.overrides`, and refuses a rule that splits one."""

from collections import defaultdict
from collections.abc import Mapping

from quantcal_api.outcome import Cause
from quantcal_api.schemes import SchemeName
from quantcal_api.spec import Override, Quantization
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.names import whole_module
from quantcal_worker.quantization.ignore_rules import match_rules
from quantcal_worker.quantization.plan import Members


def apply_overrides(
    quantization: Quantization, modules: Mapping[str, Members], spellings: Mapping[str, str]
) -> tuple[dict[str, SchemeName], list[str]]:
    """Returns the scheme of each fused module that a rule matches, and the rules that win none.

    `spellings` has the stored name for each name that a rule may match.
    """
    overrides = quantization.overrides
    by_rule = match_rules((each.match for each in overrides), spellings, "overrides")
    first: dict[str, int] = {}
    for number, override in enumerate(overrides):
        for name in by_rule[override.match]:
            first.setdefault(spellings[name], number)

    winners: dict[str, Override] = {}
    used, examples = set[int](), defaultdict[str, dict[SchemeName, str]](dict)
    for name, members in modules.items():
        for member in members:
            scheme = quantization.scheme
            if numbers := [first[each] for each in (name, member) if each in first]:
                used.add(min(numbers))
                winners[name] = overrides[min(numbers)]
                scheme = winners[name].scheme
            examples[whole_module(name)].setdefault(scheme, member)
    for whole, parts in examples.items():
        if len(parts) > 1:
            given = " and ".join(f"{scheme} to {member}" for scheme, member in parts.items())
            raise StageError(
                Cause.INVALID_SPEC,
                f"quantization.overrides splits {whole}, which engines run as one module: it gives "
                f"{given}. Match all of its parts or none",
            )
    idle = [each.match for number, each in enumerate(overrides) if number not in used]
    return {name: override.scheme for name, override in winners.items()}, idle
