"""Chooses a folder's weight files as transformers does. Every stage and the engine use this."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

from quantcal_worker.common.errors import and_more
from quantcal_worker.model.config import CONFIG, WEIGHTS_KEY, ModelConfig

INDEX: Final = "model.safetensors.index.json"

_ADAPTER_FILES: Final = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_SINGLE: Final = "model.safetensors"
_PICKLED: Final = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_ANOTHER_FORM: Final = re.compile(r"consolidated.*|model\.(fp32|fp16|bf16)([.-].+)?\.safetensors")
"""Repositories ship these beside the same model: Mistral's format, and transformers' variants."""


@dataclass(frozen=True)
class WeightFiles:
    names: list[str]
    index: str | None = None
    """The index that lists the files, if one does."""
    weight_map: Mapping[str, str] = field(default_factory=dict)


def choose_weight_files(
    names: Collection[str], config: ModelConfig, read_json: Callable[[str], dict[str, Any]]
) -> WeightFiles:
    """Returns the weight files, or raises a ValueError if the folder is ambiguous.

    The error's message is a predicate, which the caller puts after the model's URI.
    """

    def indexed(index: str) -> WeightFiles:
        listed = read_json(index).get("weight_map")
        if not isinstance(listed, dict) or not all(isinstance(f, str) for f in listed.values()):
            raise ValueError(f"has a damaged {index}: weight_map must map tensors to files")
        return WeightFiles(sorted(set(listed.values())), index, listed)

    if adapter := [name for name in _ADAPTER_FILES if name in names]:
        raise ValueError(
            f"holds an adapter ({', '.join(adapter)}), which would not be applied. Merge it with "
            "PEFT's merge_and_unload, and use what save_pretrained then writes. If it is merged "
            "already, or not wanted, move its files out of the folder"
        )
    if named := config.document.get(WEIGHTS_KEY):
        if named not in names or not named.endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(f"has no safetensors file {named}, which its {WEIGHTS_KEY} names")
        return indexed(named) if named.endswith(".json") else WeightFiles([named])

    loose = sorted(name for name in top_level_safetensors(names) if not _ANOTHER_FORM.match(name))
    if _SINGLE in names and INDEX in names:
        return _single_or_indexed(indexed(INDEX), names, config)
    if INDEX in names:
        return indexed(INDEX)
    if _SINGLE in names and (others := [name for name in loose if name != _SINGLE]):
        raise ValueError(
            f"has {and_more(others)} beside {_SINGLE}, and no index. transformers would load only "
            f"{_SINGLE} and vLLM all of them: move out what is not part of the model"
        )
    if loose and _SINGLE not in names and (pickled := [n for n in _PICKLED if n in names]):
        raise ValueError(
            f"has {pickled[0]}, which transformers would load, and {and_more(loose)}, which vLLM "
            "would load: move out what is not part of the model"
        )
    return WeightFiles(loose)


def weight_paths(folder: Path) -> list[Path]:
    """Returns the weight files of a model that is on this machine and has passed `prepare`.

    Those that an index lists may still be on their way.
    """
    return [folder / name for name in _weight_files_in(folder).names]


def indexed_tensors(folder: Path) -> Mapping[str, str]:
    """Returns each tensor's file by the index of such a model, or nothing if it has no index."""
    return _weight_files_in(folder).weight_map


def _weight_files_in(folder: Path) -> WeightFiles:
    def read_json(name: str) -> dict[str, Any]:
        return dict(json.loads((folder / name).read_bytes()))

    config = ModelConfig(read_json(CONFIG))
    names = {path.name for path in folder.iterdir() if path.is_file()}
    if named := config.document.get(WEIGHTS_KEY):
        names.add(named)  # It may be in a subfolder.
    return choose_weight_files(names, config, read_json)


def top_level_safetensors(names: Collection[str]) -> list[str]:
    """Returns the safetensors files but hidden ones, such as macOS's ._model.safetensors."""
    return [name for name in names if re.fullmatch(r"[^./][^/]*\.safetensors", name)]


def _single_or_indexed(
    indexed: WeightFiles, names: Collection[str], config: ModelConfig
) -> WeightFiles:
    """Chooses between model.safetensors, as transformers would, and the index, as vLLM would."""
    others = [name for name in indexed.names if name != _SINGLE]
    if _SINGLE in indexed.names:
        if any(name not in names for name in others):
            return indexed  # The caller names the missing file.
        # An MTP layer may be added in a file of its own. transformers has no use for it.
        elsewhere = (tensor for tensor, file in indexed.weight_map.items() if file != _SINGLE)
        if all(tensor.startswith(config.draft_prefixes()) for tensor in elsewhere):
            return indexed
    elif not any(name in names for name in others):
        return WeightFiles([_SINGLE])  # The index was left over from an earlier save.
    raise ValueError(
        f"has {_SINGLE}, which transformers would load alone, and an index of {and_more(others)}, "
        "which vLLM would load: move out what is not part of the model"
    )


def advise_on_other_format(names: Collection[str]) -> str | None:
    """Says what to do with a folder that holds a model, but not as config.json and safetensors."""

    def has(*suffixes: str) -> bool:
        return any(name.lower().endswith(suffixes) for name in names)

    if any(name in names for name in _ADAPTER_FILES):
        return (
            "It holds only an adapter: merge that into its base model with PEFT's "
            "merge_and_unload, and use what save_pretrained then writes"
        )
    inside = sorted(name for name in names if name.endswith("/config.json"))
    if inside and "config.json" not in names:
        return f"There is one in {inside[0].removesuffix('config.json')}: use that folder"
    if "params.json" in names or any(name.startswith("consolidated") for name in names):
        return "It is in its maker's own format: use the model's transformers version"
    if has(".gguf"):
        return "GGUF is llama.cpp's format: use the 16-bit model that it was made from"
    if has(".bin", ".pt", ".pth", ".ckpt") and not has(".safetensors"):
        return (
            "Pickle files are never loaded, since they can run code. If you trust these, load "
            "them with transformers' from_pretrained, and use what save_pretrained then writes"
        )
    return None
