"""Finds the files that a dataset's URI names, in the order in which they are read."""

from collections.abc import Collection
from dataclasses import replace

from quantcal_api.spec import Dataset, Spec, Storage
from quantcal_worker.dataset import limits
from quantcal_worker.dataset.files import DataFile, StorageTree, Tree, compression_by_name
from quantcal_worker.dataset.hub import HubTree
from quantcal_worker.dataset.output_overlap import check_outside_output, without_outputs
from quantcal_worker.dataset.patterns import data_files, matching, split_glob, visible
from quantcal_worker.dataset.splits import train_split
from quantcal_worker.storage import address


def find_files(dataset: Dataset, spec: Spec) -> list[DataFile]:
    files = _named_files(dataset, spec.storage)
    check_outside_output(files, spec)
    return files


def _named_files(dataset: Dataset, storage: Storage) -> list[DataFile]:
    tree, path = _open(dataset.uri, storage)
    if file := tree.file(path):
        folder, _, name = path.rpartition("/")
        return [replace(file, image_folder=tree.image_folder(folder, name))]

    # A folder may well be named `data [old]`, so brackets are first taken as they are.
    for folder, pattern in dict.fromkeys([split_glob(path, "*?"), split_glob(path)]):
        recursive = pattern in ("", "**") or "/" in pattern
        if files := _list_folder(dataset, tree, folder, recursive=recursive):
            break
    if pattern:
        names = matching(pattern, files)
    elif files and isinstance(tree, HubTree) and not path:
        names = train_split(dataset, files, tree.configs)
    else:
        names = data_files(dataset.uri, files, dataset.format)
    if not names:
        raise limits.refusal(
            f"there is no dataset file at {dataset.uri}{_reason_for_no_files(files, pattern)}"
        )
    _check_no_copies(dataset.uri, names)
    return [replace(files[name], image_folder=tree.image_folder(folder, name)) for name in names]


def _open(uri: str, storage: Storage) -> tuple[Tree, str]:
    if uri.startswith("hf://"):
        return HubTree.open(uri)
    address.parse(uri)  # A tree parses only the parent, and advice on a link needs the whole URI.
    return StorageTree(storage), uri


def _reason_for_no_files(names: Collection[str], pattern: str) -> str:
    if pattern.startswith(("_", ".", "~")) or (names and not (pattern or visible(names))):
        return ": a name that begins with `.`, `_` or `~` is read only if it is given in full"
    if pattern or not names:
        return ""
    if any(name.endswith(".arrow") for name in names):
        return ": Arrow is not read, so save the dataset with `to_parquet`"
    return ": no file there has a known extension, so name one, or set `format`"


def _check_no_copies(uri: str, names: list[str]) -> None:
    present = set(names)
    for name in filter(compression_by_name, names):
        if (stem := name.rpartition(".")[0]) in present:
            raise limits.refusal(f"{uri} has both {stem} and {name}: choose with a glob")


def _list_folder(
    dataset: Dataset, tree: Tree, folder: str, *, recursive: bool
) -> dict[str, DataFile]:
    files = tree.files(folder, recursive=recursive)
    if len(files) > limits.FILES:
        raise limits.refusal(
            f"{dataset.uri} is among more than {limits.FILES:,} files: name a folder further in"
        )
    return without_outputs(files)
