"""The engine's modules under the names that the checkpoint knows them by."""

from collections.abc import Iterable, Iterator
from typing import Any

from quantcal_worker.statistics.names import module_key


def named_modules(models: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for model in models:
        for name, module in model.named_modules():
            yield module_key(name).replace("language_model.model.", "model.language_model."), module
