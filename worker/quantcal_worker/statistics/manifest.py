"""Builds manifest.json, which says where the artifacts came from and marks them as complete.

The manifest holds no time, path or DP size, so the same job always gives the same bytes.
"""

import hashlib
from collections.abc import Iterator
from typing import Any, Literal

from quantcal_api.base import ApiModel
from quantcal_worker.common.versions import version
from quantcal_worker.model.names import expert_key
from quantcal_worker.model.signature import Signature
from quantcal_worker.plan.types import Plan, RowDigests
from quantcal_worker.statistics.observation import Kind, Statistics


class Manifest(ApiModel):
    format_version: Literal[1] = 1
    fingerprint: str
    model_identity: str
    model_weights: str | None = None
    """A digest of the weight files' content. Earlier manifests have only the signature."""
    model_signature: Signature | None = None
    """None with dummy weights."""
    samples: int
    tokens: int
    row_digests: RowDigests | None = None
    """The calibration rows. A job that reuses the statistics must not be verified on them."""
    dummy_weights: bool
    engine: dict[str, Any]
    versions: dict[str, str]
    files: dict[str, str]
    """Each file's SHA-256."""
    token_counts: dict[str, int]


def build_manifest(plan: Plan, statistics: Statistics, files: dict[str, bytes]) -> Manifest:
    return Manifest(
        fingerprint=plan.fingerprint,
        model_identity=plan.model_identity,
        model_weights=plan.model_weights,
        model_signature=plan.model_signature,
        samples=plan.summary.samples,
        tokens=plan.summary.tokens,
        row_digests=plan.row_digests,
        dummy_weights=plan.engine.dummy_weights,
        engine=plan.engine.model_dump(include={"device", "dtype", "tensor_parallel"}),
        versions={
            "quantcal": version("quantcal"),
            "vllm": plan.engine.version,
            "torch": version("torch"),
        },
        files={name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        token_counts=dict(_token_counts(statistics)),
    )


def _token_counts(statistics: Statistics) -> Iterator[tuple[str, int]]:
    for name, observation in statistics.items():
        if observation.site.kind is Kind.EXPERTS:
            yield name, int(observation.tokens.sum())
            yield from ((expert_key(name, e), n) for e, n in enumerate(observation.tokens.tolist()))
        else:
            yield name, int(observation.tokens[0])
