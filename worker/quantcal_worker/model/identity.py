"""Computes a model's identity, which is a digest of its config, its weights and its code.

`signature` is the cheaper comparison, which reads only samples.
"""

from collections.abc import Iterable

from quantcal_api.spec import Spec
from quantcal_worker.common.digests import digest
from quantcal_worker.model.hashes import Hashes, hash_files
from quantcal_worker.model.source import SourceModel
from quantcal_worker.storage import Folder


def hash_source(
    spec: Spec, source: SourceModel, side_files: Iterable[str], store: Folder
) -> Hashes:
    """Hashes every file that the job's results depend on, `side_files` among them."""
    weights = () if spec.engine.dummy_weights else source.weight_files
    code = code_files(source) if spec.model.trust_remote_code else ()
    return hash_files(source, dict.fromkeys([*weights, *code, *side_files]), [store])


def model_identity(spec: Spec, source: SourceModel, hashes: Hashes) -> str:
    code = code_files(source) if spec.model.trust_remote_code else []
    return digest(
        source.config.document,
        weights_digest(source, hashes),
        {name: hashes[name].sha256 for name in code},
    )


def weights_digest(source: SourceModel, hashes: Hashes) -> str:
    return digest(sorted(hashes[name].sha256 for name in source.weight_files if name in hashes))


def identity_in_format_1(source: SourceModel) -> str:
    """Returns the identity in results of format version 1, made of files' sizes and versions."""
    names = [*source.weight_files, *code_files(source)]
    files = source.origin.files
    return digest(source.config.document, {n: (files[n].size, files[n].version) for n in names})


def code_files(source: SourceModel) -> list[str]:
    return [name for name in source.non_weight_files if name.endswith(".py")]
