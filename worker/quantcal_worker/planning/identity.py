"""Tells one model from another by reading little.

Its identity belongs to these very files. Its signature is shared by a copy, wherever that is kept.
"""

import hashlib
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.digests import digest
from quantcal_worker.errors import StageError
from quantcal_worker.planning.plan import Plan, Signature
from quantcal_worker.source.model import SourceModel
from quantcal_worker.source.origin import DOWNLOADS_AT_ONCE

# Manifests hold the results, so other values would refuse every stored calibration.
_TENSORS_OF_A_KIND = 6
_BYTES_OF_A_TENSOR = 4096


def model_identity(source: SourceModel) -> str:
    """Weights count by size and version: hashing hundreds of gigabytes would take too long."""
    code = {name: file for name, file in source.side_files.items() if name.endswith(".py")}
    files = {name: (file.size, file.version) for name, file in (source.weight_files | code).items()}
    return digest(source.config.document, files)


def open_planned_source(spec: Spec, plan: Plan) -> SourceModel:
    """The model as a later stage finds it, which must be as `prepare` found it."""
    source = SourceModel(spec.model.changed(revision=plan.commit), spec.storage)
    if model_identity(source) != plan.model_identity:
        raise StageError(Cause.INVALID_MODEL, f"{source.uri} has changed since the job was planned")
    return source


def sign(source: SourceModel) -> Signature:
    config, tensors = source.config, source.tensors

    def sample(name: str) -> str:
        tensor = tensors[name]
        start = tensor.start + max(tensor.size - _BYTES_OF_A_TENSOR, 0) // 2
        end = min(start + _BYTES_OF_A_TENSOR, tensor.end)
        return hashlib.sha256(source.origin.read(tensor.file, start, end)).hexdigest()

    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        samples = list(pool.map(sample, _sampled(source)))
    return Signature(
        architecture=digest(config.document.get("model_type"), config.query_heads, config.kv_heads),
        shapes=digest({name: tensor.shape for name, tensor in tensors.items()}),
        weights=digest(samples),
    )


def _sampled(source: SourceModel) -> list[str]:
    """Some of each kind of matrix, first layer to last: a fine-tune may change only one kind."""
    kinds = defaultdict(list)
    for name in sorted(source.tensors, key=lambda name: (_numbers(name), name)):
        if len(source.tensors[name].shape) > 1 and source.tensors[name].size:
            kinds[re.sub(r"\.\d+\.", ".", name)].append(name)
    steps = _TENSORS_OF_A_KIND - 1
    return sorted(
        {kind[(len(kind) - 1) * n // steps] for kind in kinds.values() for n in range(steps + 1)}
    )


def _numbers(name: str) -> list[int]:
    return [int(part) for part in name.split(".") if part.isdecimal()]
