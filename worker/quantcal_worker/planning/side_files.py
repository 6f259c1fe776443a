"""Chooses the source's files that are published beside the weights.

A Hub repository was published as it is. A folder may hold anything, such as prompts and secrets,
so from it only the files that transformers and vLLM read are taken, with the licence.
"""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Final

from fsspec.utils import glob_translate

from quantcal_api.locations import split_claim
from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.common import progress
from quantcal_worker.common.errors import StageError, and_more
from quantcal_worker.dataset.patterns import matching
from quantcal_worker.model.config import CONFIG
from quantcal_worker.model.loader_files import MISLEADING, READ_BY_LOADERS, remote_code_files
from quantcal_worker.model.source import SourceModel
from quantcal_worker.plan.types import SideFiles
from quantcal_worker.storage import claim_path
from quantcal_worker.storage.address import parse

_LICENCE: Final = re.compile(
    r"""( (?i: (model[-_])?licen[cs]e([-_](model|code|weights))? | notice | copying | use_policy )
        | ([A-Z][A-Za-z0-9.]*[-_ ])* (LICEN[CS]E|NOTICE|COPYING) ([-.][A-Z0-9][A-Za-z0-9]*)*
        | LICENSES/[^/.]+(\.\d+)*
    ) (?i: \.(md|txt|rst|pdf) )?""",
    re.VERBOSE,
)
_WEIGHTS: Final = re.compile(
    r"\.(safetensors|bin|pth?|ckpt|gguf|ggml|np[yz]|pkl|pickle|ot|pb|tflite|keras|engine|nemo"
    r"|distcp|tensors|pdparams)([.~]|$)",
    re.IGNORECASE,
)
"""Matches weights in any format, and copies such as model.safetensors.bak."""


def choose_side_files(spec: Spec, source: SourceModel) -> SideFiles:
    # A link that leads nowhere is chosen like a file, so that it cannot go missing in silence.
    names = [n for n in (*source.non_weight_files, *source.dangling_links) if n not in MISLEADING]
    chosen = {name for name in names if source.is_from_hub(name)}
    if len(chosen) < len(names):
        needed = {n for n in names if READ_BY_LOADERS.fullmatch(n) or _LICENCE.fullmatch(n)}
        chosen |= needed | remote_code_files(source, names)
    datasets = _dataset_files(spec, names)
    chosen -= datasets

    for pattern in spec.output.copy_files:
        found = {name for name in names if _matches(pattern, name) and not _WEIGHTS.search(name)}
        # The prompts are published only if they are named in full.
        found -= datasets - {str(PurePosixPath(pattern))}
        chosen |= found
        if not found:
            progress.warn(
                f"output.copyFiles: {pattern} matches no file that can be published. Weights, "
                "hidden files and files that would mislead a loader never are"
            )

    if broken := sorted(chosen.intersection(source.dangling_links)):
        raise StageError(
            Cause.INVALID_MODEL,
            f"{source.uri} has a dangling link at {and_more(broken)}: restore it",
        )
    used = {CONFIG, source.index_file, *source.weight_files, *chosen}
    return SideFiles(copied=sorted(chosen), left_out=sorted(source.origin.files.keys() - used))


def _matches(pattern: str, name: str) -> bool:
    """Tells whether a pattern is the file's name, one of its folders, or a glob that matches it."""
    glob, path = PurePosixPath(pattern), PurePosixPath(name)
    # As in a shell, `**` crosses folders only where it stands alone.
    parts = (part if part == "**" else re.sub(r"\*+", "*", part) for part in glob.parts)
    return glob in (path, *path.parents[:-1]) or bool(
        re.match(glob_translate("/".join(parts)), name)
    )


def _dataset_files(spec: Spec, names: Collection[str]) -> set[str]:
    """Returns the files that are the job's datasets.

    It goes by the URIs alone, since a later stage may have no access to the datasets.
    """
    if spec.model.uri.startswith("hf://"):
        return set()
    root, found = _location(spec.model.uri), set[str]()
    for uri in (spec.dataset and spec.dataset.uri, spec.verification.dataset.uri):
        if not uri or uri.startswith("hf://"):
            continue
        dataset = _location(uri)
        if dataset.is_absolute():  # The model's folder may hold a link to it.
            found |= {name for name in names if (root / name).resolve() == dataset}
        if root in dataset.parents:
            inside = dataset.relative_to(root)
            found |= {name for name in names if Path(name).is_relative_to(inside)}
            # A glob such as *.json matches the tokenizer's files beside the rows.
            globbed = set(matching(inside.as_posix(), names))
            found |= {name for name in globbed if not READ_BY_LOADERS.fullmatch(name)} or globbed
    return found


def _location(uri: str) -> Path:
    """Returns an absolute path on this machine, or a relative one that begins with a bucket."""
    if claim := split_claim(uri):
        return (claim_path(claim[0]) / claim[1]).resolve()  # It need not be mounted.
    bucket, path = parse(uri)
    return Path(bucket.service, bucket.name, path.strip("/")) if bucket else Path(path).resolve()
