"""Computes the SHA-256 digests that identify stored work. Their values must never change."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from quantcal_api.base import ApiModel


def digest(*parts: object) -> str:
    """Returns a digest that is equal for equal JSON values.

    Only a model's fields that differ from their defaults count, so that a field added in a later
    version leaves stored digests alone.
    """

    def as_json(model: ApiModel) -> dict[str, Any]:
        return model.model_dump(mode="json", exclude_defaults=True)

    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=as_json).encode()).hexdigest()


def digest_of_bytes(chunks: Iterable[bytes | memoryview]) -> str:
    total = hashlib.sha256()
    for chunk in chunks:
        total.update(chunk)
    return total.hexdigest()
