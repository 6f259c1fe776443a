"""Tells which files of a model's folder transformers and vLLM read, remote code included.

The code is searched for its imports, and never run.
"""

import posixpath
import re
from collections.abc import Collection, Iterator
from typing import Final

from quantcal_worker.model.config import CONFIG
from quantcal_worker.model.source import SourceModel

READ_BY_LOADERS: Final = re.compile(
    r"""(generation|tokenizer|preprocessor|video_preprocessor|processor|audio_tokenizer)_config\.json
    | (tokenizer|special_tokens_map|added_tokens|tekken|vocab|emoji)\.json
    | tokenizer\.\d[\d.]*\.json | (vocab|merges)\.txt | bpe\.codes | [^/]+\.tiktoken
    | (tokenizer|tiktoken|spiece|spm|sentencepiece|sentencepiece\.bpe)\.model
    | tokenizer\.model\.v\d+(m\d+)?
    | chat_template\.(jinja|json) | additional_chat_templates/[^/]+\.jinja""",
    re.VERBOSE,
)
MISLEADING: Final = {
    "adapter_config.json",
    "angelslim_config.json",
    "hf_quant_config.json",
    "quant_config.json",
    "quant_model_description.json",
    "quantcal-quantization.json",
    "quantization_config.json",
    "quantize_config.json",
}
"""A loader that finds one of these takes the checkpoint for something else."""


def affects_loading(name: str) -> bool:
    if name.endswith(".safetensors"):
        return "/" not in name
    return name in MISLEADING or READ_BY_LOADERS.fullmatch(name) is not None


_CONFIGS: Final = (
    *(CONFIG, "tokenizer_config.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json"),
)
_CUSTOM_GENERATE: Final = ("custom_generate/generate.py", "custom_generate/requirements.txt")
_RELATIVE_IMPORT: Final = re.compile(
    r"^[ \t]*from[ \t]+(\.+)([\w.]*)[ \t]+import[ \t]*(\([^)]*\)|.*)", re.MULTILINE
)
_VOCABULARY_FILES: Final = re.compile(r"vocab_files_names\b[^=\n]*=\s*\{([^}]*)\}", re.IGNORECASE)


def remote_code_files(source: SourceModel, names: Collection[str]) -> set[str]:
    """Returns those of `names` that are remote code, or its tokenizers' vocabularies."""
    if not any(name.endswith(".py") for name in names):
        return set()
    documents = [source.read_json(name) for name in _CONFIGS if name in source.origin.files]
    pending = [*_CUSTOM_GENERATE, *(f"{module}.py" for module in _modules(documents))]
    found = set[str]()
    while pending:
        if (name := pending.pop()) in names and name not in found:
            found.add(name)
            if name.endswith(".py") and name in source.origin.files:
                pending += _needed_by(name, source.read(name).decode(errors="replace"))
    return found


def _modules(value: object, *, in_map: bool = False) -> Iterator[str]:
    """Yields the module of each class that a config names, as `[ORG/NAME--]module.Class`."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _modules(inner, in_map=in_map or key in ("auto_map", "impl"))
    elif isinstance(value, list):
        for inner in value:
            yield from _modules(inner, in_map=in_map)
    elif in_map and isinstance(value, str):
        yield value.rpartition("--")[2].rpartition(".")[0]


def _needed_by(name: str, code: str) -> Iterator[str]:
    """Yields the files that this code may need. An import may be a module, a package or neither."""
    for dots, module, imported in _RELATIVE_IMPORT.findall(code):
        package = posixpath.join(posixpath.dirname(name), *[".."] * (len(dots) - 1))
        members = re.findall(r"\w+", re.sub(r"#.*|\bas\s+\w+", "", imported))
        for parts in ([*filter(None, module.split(".")), member] for member in members or ["*"]):
            for depth in range(1, len(parts) + 1):
                path = posixpath.normpath(posixpath.join(package, *parts[:depth]))
                yield from (f"{path}.py", f"{path}/__init__.py")
    for table in _VOCABULARY_FILES.findall(code):
        yield from re.findall(r""":\s*["'](?:\./)?([^"']+)["']""", table)
