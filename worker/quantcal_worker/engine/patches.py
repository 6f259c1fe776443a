"""Wraps methods of single objects, and can restore them.

torch's module hooks are not enough: the Transformers backend calls `forward` directly, and some of
the objects that we observe are not modules.
"""

from collections.abc import Callable
from functools import partial
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._replaced: list[tuple[object, str, Any]] = []

    def around(self, owner: object, method: str, wrapper: Callable[..., Any]) -> None:
        """Replaces a method. `wrapper` gets the original method, and then the arguments."""
        original = getattr(owner, method)
        self._replaced.append((owner, method, original))
        setattr(owner, method, partial(wrapper, original))

    def before(self, owner: object, method: str, observe: Callable[..., None]) -> None:
        def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            observe(*args, **kwargs)
            return original(*args, **kwargs)

        self.around(owner, method, wrapper)

    def undo(self) -> None:
        while self._replaced:
            setattr(*self._replaced.pop())
