"""The least that a job in a cluster must say. Nothing is behind its URIs."""

MINIMAL_SPEC = {
    "model": {"uri": "s3://models/tiny"},
    "dataset": {"uri": "s3://data/rows.jsonl"},
    "output": {"uri": "s3://artifacts/tiny"},
}

STATIC_ATTENTION = {"match": "self_attn", "scheme": "fp8-static"}
WITHOUT_DATA = {"dataset": None, "quantization": {"scheme": "fp8-dynamic"}}
NEED_A_DATASET = [
    WITHOUT_DATA | fields
    for fields in (
        {"quantization": None},
        {"quantization": {"scheme": "fp8-static"}},
        {"quantization": {"scheme": "fp8-dynamic", "overrides": [STATIC_ATTENTION]}},
        {"quantization": {"scheme": "int8-pdmix", "format": "ascend"}},
        {"quantization": {"scheme": "fp8-dynamic", "kvCache": {}}},
        {"calibration": {"collect": "all"}},
        {"calibration": {"kvCache": {"search": {}}}},
        {"output": {"uri": "s3://artifacts/new", "calibrationUri": "s3://artifacts/statistics"}},
    )
]
"""The API server and the command must refuse the same jobs."""
