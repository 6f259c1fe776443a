"""Has vLLM check the user's engine arguments, before any GPU is held.

vLLM takes many seconds to import, so a job with no extra arguments skips it.
"""

import dataclasses
import difflib
from typing import Any

from pydantic import TypeAdapter, ValidationError

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.engine.user_arguments import check_user_arguments

_PLAIN_TYPES = [form for plain in (bool, int, float, str) for form in (plain, plain | None)]


def checked_arguments(given: dict[str, Any], field: str) -> dict[str, Any]:
    """Checks the arguments in the spec field `field`, and returns them as vLLM spells them."""
    if arguments := check_user_arguments(given, field):
        _check_names_and_types(arguments, field)
    return arguments


def _check_names_and_types(arguments: dict[str, Any], field: str) -> None:
    from vllm.engine.arg_utils import EngineArgs

    types: dict[str, Any] = {each.name: each.type for each in dataclasses.fields(EngineArgs)}
    for name, value in arguments.items():
        if name not in types:
            near = difflib.get_close_matches(name, types, n=1)
            hint = f". Did you mean {near[0]}?" if near else ""
            raise StageError(Cause.INVALID_SPEC, f"{field}: vLLM has no argument {name}{hint}")
        # vLLM builds its nested settings from mappings itself.
        if types[name] in _PLAIN_TYPES:
            try:
                TypeAdapter(types[name]).validate_python(value, strict=True)
            except ValidationError as error:
                problem = error.errors()[0]["msg"]
                raise StageError(Cause.INVALID_SPEC, f"{field}.{name}: {problem}") from error
