"""The least that a job in a cluster must say. Nothing is behind its URIs."""

MINIMAL_SPEC = {
    "model": {"uri": "s3://models/tiny"},
    "dataset": {"uri": "s3://data/rows.jsonl"},
    "output": {"uri": "s3://artifacts/tiny"},
}
