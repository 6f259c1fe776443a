"""A dataset is found and read in the same way on every kind of storage."""

import gzip

import pytest

from quantcal_api.spec import Dataset
from quantcal_worker.dataset.containers import read_rows
from quantcal_worker.dataset.finding import find_files
from quantcal_worker.errors import StageError
from tests.support.saving import jsonl, parquet


def test_a_file_a_folder_and_a_glob(anywhere):
    def texts(path):
        dataset = Dataset(uri=anywhere.uri + path)
        files = find_files(dataset, anywhere.settings)
        return [row.parse(row.raw)["text"] for file in files for row in read_rows(file, dataset)]

    folder = anywhere.open("my data")
    folder.write("b.parquet", parquet([{"text": "b"}]))
    folder.write("a.parquet", parquet([{"text": "a"}]))
    folder.write("README.md", b"Rows.")

    assert texts("") == texts("/my data") == texts("/my data/") == ["a", "b"]
    assert texts("/my data/b.parquet") == texts("/*/[b].parque?") == ["b"]
    folder.write("c.jsonl.gz", gzip.compress(jsonl([{"text": "c"}])))
    assert texts("/my data/c.jsonl.gz") == texts("/**/*.gz") == ["c"]
    with pytest.raises(StageError, match="no dataset file at"):
        texts("/my data/d.jsonl")
