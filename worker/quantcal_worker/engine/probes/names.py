"""Lists the engine's modules under the names that they have in the checkpoint."""

from collections.abc import Iterable, Iterator
from typing import Any

from quantcal_worker.model.names import module_key


def named_modules(models: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for model in models:
        for name, module in model.named_modules():
            yield module_key(name).replace("language_model.model.", "model.language_model."), module
