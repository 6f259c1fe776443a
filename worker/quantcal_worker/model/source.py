"""Opens a source model: finds which of its files are weights, and reads their headers."""

import json
import os
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from quantcal_api.outcome import Cause
from quantcal_api.spec import Model, Storage
from quantcal_worker.common.errors import StageError, and_more
from quantcal_worker.model.arriving import ArrivingModel, arriving_model
from quantcal_worker.model.checks.completeness import why_incomplete
from quantcal_worker.model.checks.config_types import wrong_types
from quantcal_worker.model.checks.model_kind import why_not_generative
from quantcal_worker.model.checks.quantized import quantization_mismatch
from quantcal_worker.model.checks.shapes import wrong_shape
from quantcal_worker.model.config import CONFIG, ModelConfig
from quantcal_worker.model.hub.environment import configure_hub
from quantcal_worker.model.hub.origin import HubOrigin
from quantcal_worker.model.origin import FolderOrigin, Origin
from quantcal_worker.model.signature import Signature, sign
from quantcal_worker.model.weight_files import INDEX as INDEX
from quantcal_worker.model.weight_files import (
    WeightFiles,
    advise_on_other_format,
    choose_weight_files,
    top_level_safetensors,
)
from quantcal_worker.storage import File, Folder, cache_root, claim_path
from quantcal_worker.storage.backend import is_hidden_folder
from quantcal_worker.storage.safetensors import StoredTensor, read_headers

_MODULES = "modules.json"
_MODELOPT = "hf_quant_config.json"
_TOKENIZER_FILES = ("tokenizer", "vocab", "spiece", "tiktoken")
_WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack"),
    *(".onnx", ".onnx_data", ".index.json"),
)


class SourceModel:
    def __init__(self, model: Model, storage: Storage) -> None:
        self.uri = model.uri
        # Every process opens the source first. Its datasets may be on the Hub though it is not.
        configure_hub(storage)
        # Outside a cluster the claim is not there, and the same job file must still run.
        claim = claim_path(model.cache_claim) if model.cache_claim else None
        self.shared_cache = claim if claim and claim.is_dir() else None
        self.origin: Origin = (
            HubOrigin(model, self.shared_cache)
            if model.uri.startswith("hf://")
            else FolderOrigin(Folder.open(model.uri, storage), self.shared_cache or cache_root())
        )
        # Deeper links, such as a training run's logs, matter only if they would be published.
        if broken := [name for name in self.dangling_links if _is_where_loaders_look(name)]:
            raise StageError(
                Cause.INVALID_MODEL,
                f"{self.uri} has a dangling link at {and_more(broken)}: restore it, or remove it",
            )
        if CONFIG not in self.origin.files:
            raise self._lacking(f"no model at {self.uri}: it has no {CONFIG}", self._advice())

    @cached_property
    def config(self) -> ModelConfig:
        config = ModelConfig(self.read_json(CONFIG))
        if problem := next(wrong_types(config.document, tested=config.is_tested), None):
            raise StageError(Cause.INVALID_MODEL, f"{self.uri}/{CONFIG}: {problem}")
        return config

    @cached_property
    def weight_files(self) -> dict[str, File]:
        """The files that transformers would load."""
        files, names = self.origin.files, set(self._weights.names)
        if missing := sorted(names - files.keys()):
            raise self._lacking(f"{self.uri} lacks {missing[0]}, which its index lists")
        return {name: files[name] for name in sorted(names)}

    @property
    def index_file(self) -> str | None:
        return self._weights.index

    @cached_property
    def dangling_links(self) -> list[str]:
        return _dangling_links(self._path) if self._path else []

    def is_from_hub(self, name: str) -> bool:
        """Tells whether a file is a Hub repository's, even if it is read from a cached snapshot."""
        if self._path:
            return _is_from_hub_cache(self._path, name)
        return isinstance(self.origin, HubOrigin)

    @cached_property
    def non_weight_files(self) -> dict[str, File]:
        """The tokenizer, the licence and every other file that a checkpoint could copy."""
        paths = {name: PurePosixPath(name) for name in sorted(self.origin.files)}
        # Folders such as onnx/ and original/ hold the same model in another form.
        copies = {
            path.parts[0]
            for name, path in paths.items()
            if len(path.parts) > 1 and name.endswith(_WEIGHT_SUFFIXES)
        }
        return {
            name: self.origin.files[name]
            for name, path in paths.items()
            if name != CONFIG
            and not name.endswith(_WEIGHT_SUFFIXES)
            and path.parts[0] not in copies
            and not any(part.startswith((".", "__pycache__")) for part in path.parts)
        }

    @property
    def size_bytes(self) -> int:
        return sum(file.size for file in (self.weight_files | self.non_weight_files).values())

    @property
    def has_tokenizer(self) -> bool:
        return any(name.startswith(_TOKENIZER_FILES) for name in self.non_weight_files)

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        """Where each tensor is stored. A model that its headers show to be unusable is refused."""
        return self._checked_tensors[0]

    @property
    def unstacked(self) -> dict[str, StoredTensor]:
        """The same tensors as vLLM loads them, with each expert's apart."""
        return self._checked_tensors[1]

    @cached_property
    def _checked_tensors(self) -> tuple[dict[str, StoredTensor], dict[str, StoredTensor]]:
        config = self.config
        self.check_generates_text()
        if not self.weight_files:
            raise self._lacking(f"{self.uri} has no .safetensors weights", self._advice())
        tensors = self._read_headers(self.weight_files)
        unstacked = config.family.unstack(tensors)
        problem = quantization_mismatch(config, unstacked)
        # Any other quantization has names and shapes of its own, and is refused as such.
        if not problem and config.has_usable_weights:
            problem = why_incomplete(config, tensors, unstacked, self._weights.weight_map)
            if not problem and config.is_tested:
                problem = wrong_shape(config, unstacked)
        if problem:
            raise StageError(Cause.INVALID_MODEL, f"{self.uri} {problem}")
        return tensors, unstacked

    @cached_property
    def signature(self) -> Signature:
        return sign(self.config, self.tensors, self.origin.read)

    def check_generates_text(self) -> None:
        pools = _MODULES in self.origin.files and b"Pooling" in self.read(_MODULES)
        if reason := why_not_generative(self.config, pools):
            raise StageError(
                Cause.INVALID_MODEL,
                f"{self.uri} does not generate text: {reason}. Only causal language models can "
                "be calibrated and quantized",
            )

    def stray_tensors(self) -> dict[str, StoredTensor]:
        """Returns the tensors of files that lie beside the weights, and are not the model's."""
        files = self.origin.files
        names = set(top_level_safetensors(files)) - self.weight_files.keys() if self._path else ()
        headers = (self._read_headers({name: files[name]}) for name in sorted(names))
        return {name: tensor for header in headers for name, tensor in header.items()}

    def fetch(self, *, weights: bool) -> Path:
        """Returns a folder on this machine that holds the model."""
        names = [CONFIG, *self.non_weight_files]
        if weights:
            names += [*self.weight_files, *filter(None, [self.index_file])]
        return self.origin.fetch(names)

    def arriving(self, *, weights: bool) -> AbstractContextManager[ArrivingModel]:
        """Does what `fetch` does, but the weights arrive while the `with` block runs."""
        folder = self.fetch(weights=False)
        if not weights or self._path:
            return nullcontext(ArrivingModel(folder, first=[]))
        self.origin.fetch([self.index_file] if self.index_file else [])
        return arriving_model(folder, self.weight_files, lambda name: self.origin.fetch([name]))

    def read(self, name: str) -> bytes:
        return bytes(self.origin.read(name, 0, self.origin.files[name].size))

    @property
    def _path(self) -> Path | None:
        return self.origin.folder.path if isinstance(self.origin, FolderOrigin) else None

    @cached_property
    def _weights(self) -> WeightFiles:
        try:
            if _MODELOPT in self.origin.files and not self.config.quantization:
                raise ValueError(
                    f"is quantized already by its {_MODELOPT}, which vLLM takes for a "
                    "quantization_config: use its 16-bit original, or remove a leftover file"
                )
            if "configuration_files" in self.config.document:
                raise ValueError(
                    f"has configuration_files in its {CONFIG}, so transformers may read another "
                    f"config: save the one that you mean as {CONFIG}"
                )
            return choose_weight_files(self.origin.files, self.config, self.read_json)
        except ValueError as error:
            raise StageError(Cause.INVALID_MODEL, f"{self.uri} {error}") from error

    def _read_headers(self, files: dict[str, File]) -> dict[str, StoredTensor]:
        try:
            return read_headers(self.origin.read, {name: file.size for name, file in files.items()})
        except ValueError as error:
            raise StageError(Cause.INVALID_MODEL, f"{self.uri}/{error}") from error

    def _advice(self) -> str | None:
        if self.origin.files:
            return advise_on_other_format(self.origin.files)
        # The URI may name one file.
        name = PurePosixPath(self.uri).name
        if name.endswith((".safetensors", ".json")):
            return "Name the model's folder, not a file in it"
        return advise_on_other_format([name]) or "A model on the Hub is written hf://ORG/NAME"

    def _lacking(self, message: str, advice: str | None = None) -> StageError:
        """Returns the error for a missing file, which an outage of the Hub may explain."""
        if outage := self.origin.outage:
            return StageError(outage.cause, f"{message}, as far as the cache tells: {outage}")
        return StageError(Cause.INVALID_MODEL, f"{message}. {advice}" if advice else message)

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            document = json.loads(self.read(name))
        except (RecursionError, ValueError) as error:
            raise StageError(Cause.INVALID_MODEL, f"{self.uri}/{name}: {error}") from error
        if not isinstance(document, dict):
            raise StageError(Cause.INVALID_MODEL, f"{self.uri}/{name} is not a JSON object")
        return document


def _is_where_loaders_look(name: str) -> bool:
    return "/" not in name or name.startswith("additional_chat_templates/")


def _dangling_links(folder: Path) -> list[str]:
    """Returns the links that lead nowhere, which a listing omits. Hidden ones are left out."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not is_hidden_folder(name)]
        paths = (Path(parent, name) for name in files if not name.startswith("."))
        found += [path for path in paths if path.is_symlink() and not path.exists()]
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _is_from_hub_cache(folder: Path, name: str) -> bool:
    """Tells whether a file in a cached snapshot is the repository's, and was not put there."""
    snapshot = folder.resolve()
    repository, link = snapshot.parent.parent, snapshot / name
    if not (repository.name.startswith("models--") and link.is_symlink()):
        return False
    return Path(os.path.normpath(link.parent / link.readlink())).parent == repository / "blobs"
