import pytest

from quantcal_api.outcome import Cause
from quantcal_worker.errors import StageError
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
        ("https://hf.co/datasets/a/b/blob/main/c.csv", "write hf://datasets/a/b/c.csv"),
        ("https://eu-west-1.console.aws.amazon.com/s3/buckets/b?prefix=m%2Fa", "write s3://b/m/a"),
        ("https://b.s3.eu-west-1.amazonaws.com/my%20model", "write s3://b/my model"),
        ("https://console.cloud.google.com/storage/browser/b/m;tab=objects", "write gs://b/m"),
        ("https://me.blob.core.windows.net/c/m", "write az://c@me.blob.core.windows.net/m"),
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
