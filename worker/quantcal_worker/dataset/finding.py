"""The files that a dataset's URI names, in the order in which they are read."""

from quantcal_api.spec import Dataset, Storage
from quantcal_worker.dataset import limits
from quantcal_worker.dataset.files import DataFile, StorageTree, Tree
from quantcal_worker.dataset.hub import HubTree
from quantcal_worker.dataset.patterns import data_files, matching, split_glob
from quantcal_worker.dataset.splits import train_split


def find_files(dataset: Dataset, storage: Storage) -> list[DataFile]:
    tree, path = _open(dataset.uri, storage)
    if file := tree.file(path):
        return [file]

    # A folder may well be named `data [old]`.
    folder, pattern = split_glob(path)
    if (not pattern or "[" in pattern) and (files := _listed(dataset, tree, path, recursive=True)):
        if isinstance(tree, HubTree) and not path:
            names = train_split(dataset, files, tree.configs)
        else:
            names = data_files(dataset.uri, files, dataset.format)
    elif pattern:
        files = _listed(dataset, tree, folder, recursive="/" in pattern or pattern == "**")
        names = matching(pattern, files)
    else:
        names = []
    if not names:
        advice = ": none there has a known extension, so name one, or set `format`"
        raise limits.refusal(
            f"no dataset file at {dataset.uri}{advice * bool(files and not pattern)}"
        )
    return [files[name] for name in names]


def _open(uri: str, storage: Storage) -> tuple[Tree, str]:
    return HubTree.open(uri) if uri.startswith("hf://") else (StorageTree(storage), uri)


def _listed(dataset: Dataset, tree: Tree, folder: str, *, recursive: bool) -> dict[str, DataFile]:
    files = tree.files(folder, recursive=recursive)
    if len(files) > limits.FILES:
        raise limits.refusal(
            f"{dataset.uri} is among more than {limits.FILES:,} files: name a folder further in"
        )
    return files
