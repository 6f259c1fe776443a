"""Lists the modules of the engine's language models, under the names that their sites have."""

from collections.abc import Iterable, Iterator
from typing import Any

from vllm.model_executor.models.interfaces import supports_multimodal

from quantcal_worker.model.names import APART_DRAFT, module_key, tower_of


def decoder_modules(model: Any) -> Iterator[tuple[str, Any]]:
    """Leaves out towers and projectors, which see no text."""
    modules = _named_modules(model)
    if any(getattr(each, "prefix", "").startswith(APART_DRAFT) for each in modules.values()):
        # Such a draft numbers its layers from 0, as the main model does.
        yield from ((name.replace("model.", APART_DRAFT, 1), m) for name, m in modules.items())
        return
    decoder = model.get_language_model() if supports_multimodal(model) else model
    own = set(decoder.modules())
    yield from ((name, m) for name, m in modules.items() if m in own and not tower_of(name))


def _named_modules(model: Any) -> dict[str, Any]:
    """Names each module once. The routed experts' runner may list a shared expert first."""
    names: dict[Any, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if module not in names or "._shared_experts." in names[module]:
            names[module] = name
    return {name: module for module, name in names.items()}


def modules_by_key(models: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for model in models:
        for name, module in decoder_modules(model):
            yield module_key(name), module
