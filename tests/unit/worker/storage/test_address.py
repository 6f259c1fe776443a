import pytest

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.storage import address


@pytest.mark.parametrize(
    ("uri", "words"),
    [
        ("pvc://data/../other", "without `..`"),
        ("pvc://data/a/../../other", "without `..`"),
        ("pvc://../etc", "without `..`"),
        ("pvc://./other", "the claim is not mounted"),
        ("s3://minio:9000/bucket", "storage.endpoint"),
        ("s3:///path", "write s3://BUCKET/PATH"),
        ("file://models/a", "three slashes"),
        ("https://huggingface.co/Qwen/Qwen3-8B/tree/main", "write hf://Qwen/Qwen3-8B"),
        ("https://hf.co/datasets/a/b/blob/main/c.csv", "write hf://datasets/a/b@main/c.csv"),
        ("https://b.s3.eu-west-1.amazonaws.com/model", "or use s3://"),
        ("https://example.com/rows.jsonl", "download it"),
        ("https://[", "download it"),
    ],
)
def test_a_uri_that_cannot_be_used_gets_advice(tmp_path, monkeypatch, uri, words):
    (tmp_path / "data").mkdir()
    monkeypatch.setenv("QUANTCAL_CLAIMS_DIR", str(tmp_path))
    with pytest.raises(StageError) as caught:
        address.parse(uri)
    assert words in caught.value.message
    assert caught.value.cause is Cause.INVALID_SPEC
