"""A source model: which of its files are weights, and what is in them."""

import json
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from quantcal_api.outcome import Cause
from quantcal_api.spec import Model, Storage
from quantcal_worker.errors import StageError
from quantcal_worker.source import other_forms
from quantcal_worker.source.completeness import defect
from quantcal_worker.source.config import CONFIG, ModelConfig
from quantcal_worker.source.config_types import wrong_types
from quantcal_worker.source.hub import HubOrigin
from quantcal_worker.source.origin import FolderOrigin, Origin
from quantcal_worker.source.tensors import StoredTensor, read_headers
from quantcal_worker.storage import File, Folder, cache_root, claim_path

INDEX = "model.safetensors.index.json"

_TOKENIZER_FILES = ("tokenizer", "vocab", "spiece", "tiktoken")
_WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack"),
    *(".onnx", ".onnx_data", ".index.json"),
)


class SourceModel:
    def __init__(self, model: Model, storage: Storage) -> None:
        self.uri = model.uri
        # Outside a cluster the claim is not there, and the same job file must still run.
        claim = claim_path(model.cache_claim) if model.cache_claim else None
        self.shared_cache = claim if claim and claim.is_dir() else None
        self.origin: Origin = (
            HubOrigin(model, self.shared_cache)
            if model.uri.startswith("hf://")
            else FolderOrigin(Folder.open(model.uri, storage), self.shared_cache or cache_root())
        )
        if CONFIG not in self.origin.files:
            raise self._lacking(f"no model at {self.uri}: it has no {CONFIG}", self._advice())

    @cached_property
    def config(self) -> ModelConfig:
        config = ModelConfig(self._json(CONFIG))
        if problem := next(wrong_types(config.document, tested=config.is_tested), None):
            raise StageError(Cause.INVALID_MODEL, f"{self.uri}/{CONFIG}: {problem}")
        return config

    @cached_property
    def weight_files(self) -> dict[str, File]:
        """As in vLLM: the files that the index lists, or every one if there is no index."""
        files = self.origin.files
        if INDEX in files:
            names = set(self._index.values())
        else:
            names = {name for name in files if name.endswith(".safetensors") and "/" not in name}
            if names == {other_forms.ADAPTER_WEIGHTS}:
                return {}
        if missing := sorted(names - files.keys()):
            raise self._lacking(f"{self.uri} lacks {missing[0]}, which its index lists")
        return {name: files[name] for name in sorted(names)}

    @cached_property
    def side_files(self) -> dict[str, File]:
        """The tokenizer, the licence and so on: all that a checkpoint carries over unchanged."""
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
        return sum(file.size for file in (self.weight_files | self.side_files).values())

    @property
    def has_tokenizer(self) -> bool:
        return any(name.startswith(_TOKENIZER_FILES) for name in self.side_files)

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        if not (sizes := {name: file.size for name, file in self.weight_files.items()}):
            raise self._lacking(f"{self.uri} has no .safetensors weights", self._advice())
        try:
            tensors = read_headers(self.origin.read, sizes)
        except ValueError as error:
            raise StageError(Cause.INVALID_MODEL, f"{self.uri}/{error}") from error
        if problem := defect(self.config, tensors, self._index):
            raise StageError(Cause.INVALID_MODEL, f"{self.uri} {problem}")
        return tensors

    def fetch(self, *, weights: bool) -> Path:
        """The model as a folder on this machine."""
        names = [CONFIG, *self.side_files]
        if weights:
            names += [*self.weight_files, *({INDEX} & self.origin.files.keys())]
        return self.origin.fetch(names)

    def read(self, name: str) -> bytes:
        return bytes(self.origin.read(name, 0, self.origin.files[name].size))

    @cached_property
    def _index(self) -> dict[str, str]:
        """The file of each tensor, by the index's account."""
        index = self._json(INDEX).get("weight_map") if INDEX in self.origin.files else {}
        if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
            raise StageError(
                Cause.INVALID_MODEL, f"{self.uri}/{INDEX}: weight_map must map tensors to files"
            )
        return index

    def _advice(self) -> str | None:
        if self.origin.files:
            return other_forms.advice(self.origin.files)
        # The URI may name one file.
        name = PurePosixPath(self.uri).name
        if name.endswith((".safetensors", ".json")):
            return "Name the model's folder, not a file in it"
        return other_forms.advice([name]) or "A model on the Hub is written hf://ORG/NAME"

    def _lacking(self, message: str, advice: str | None = None) -> StageError:
        if outage := self.origin.outage:
            return StageError(outage.cause, f"{message}, as far as the cache tells: {outage}")
        return StageError(Cause.INVALID_MODEL, f"{message}. {advice}" if advice else message)

    def _json(self, name: str) -> dict[str, Any]:
        try:
            document = json.loads(self.read(name))
        except (RecursionError, ValueError) as error:
            raise StageError(Cause.INVALID_MODEL, f"{self.uri}/{name}: {error}") from error
        if not isinstance(document, dict):
            raise StageError(Cause.INVALID_MODEL, f"{self.uri}/{name} is not a JSON object")
        return document
