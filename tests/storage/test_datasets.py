"""A dataset is found and read in the same way on every kind of storage."""

import gzip

import pytest

from quantcal_api.spec import Dataset, Spec
from quantcal_worker.common.errors import StageError
from quantcal_worker.dataset.readers import read_rows
from quantcal_worker.dataset.resolve import find_files
from tests.support.saving import jsonl, parquet


@pytest.fixture
def texts(anywhere):
    def texts(path):
        dataset, output = Dataset(uri=anywhere.uri + path), {"uri": f"{anywhere.uri}/my data/out"}
        spec = Spec(model={"uri": "-"}, dataset=dataset, output=output, storage=anywhere.settings)
        files = find_files(dataset, spec)
        return [row.parse(row.raw)["text"] for file in files for row in read_rows(file, dataset)]

    return texts


def test_an_output_is_not_read_and_holds_no_rows(anywhere, texts):
    folder = anywhere.open("my data")
    folder.write("a.json", jsonl([{"text": "a"}]))
    folder.write("out/report.json", b'{"formatVersion": 1, "passed": true}')
    folder.write("out/calibration/.quantcal-calibration.json", b"{}")
    folder.write("out/calibration/manifest.json", b"{}")
    folder.write(f"out/work/{'0' * 64}/plan.json", b"{}")
    assert texts("/my data") == texts("/**/*.json") == ["a"]

    folder.write("out/work/b.json", jsonl([{"text": "b"}]))
    for path in ("/my data", "/my data/out/work/b.json"):
        with pytest.raises(StageError, match="out/work, which this job writes and cleans"):
            texts(path)


def test_a_file_a_folder_and_a_glob(anywhere, texts):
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


def test_an_image_is_read_from_the_datasets_folder_and_from_nowhere_else(anywhere):
    anywhere.open("other").write("a.png", b"outside")
    folder = anywhere.open("my data")
    folder.write("train/rows.jsonl", jsonl([{"text": "a"}]))
    folder.write("images/a #1.png", b"inside")
    dataset, output = Dataset(uri=folder.uri), {"uri": f"{anywhere.uri}/out"}
    spec = Spec(model={"uri": "-"}, dataset=dataset, output=output, storage=anywhere.settings)
    (file,) = find_files(dataset, spec)

    read = file.image_folder.read
    assert read("images/a #1.png") == read("../images/a #1.png") == b"inside"
    for name in ("../../other/a.png", "/other/a.png"):
        with pytest.raises(ValueError, match="is outside the dataset's folder"):
            read(name)
    for name in ("../other/a.png", "images"):
        with pytest.raises(ValueError, match="there is no file"):
            read(name)
