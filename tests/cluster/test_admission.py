"""What the API server makes of the generated CRD, with no operator running."""

import pytest

from tests.cluster.product import Job, document
from tests.support.specs import MINIMAL_SPEC, NEED_A_DATASET, WITHOUT_DATA

NO_KV = {"kvCache": {"granularity": "none"}}
FP8 = {"scheme": "fp8-static"}
OVERRIDE = {"overrides": [{"match": "mlp", "scheme": "fp8-dynamic"}]}
FROM = {"calibration": {"from": "s3://artifacts/old/calibration"}, "quantization": FP8}


pytestmark = pytest.mark.usefixtures("crd")


def dry_run(cluster, name, spec):
    given = {key: value for key, value in spec.items() if value}
    return cluster.dry_run(document(name, given), check=False)


def refusal(cluster, name, spec):
    answer = dry_run(cluster, name, spec)
    assert answer.returncode != 0
    return answer.stderr


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"engine": {"devise": "cpu"}}, 'unknown field "spec.engine.devise"'),
        ({"engine": {"gpuMemoryUtilization": 0}}, "should be greater than 0"),
        ({"model": {"uri": "s3://m/tiny", "revision": "main"}}, "only to hf:// models"),
        ({"parallelism": {"dataParallel": 256, "tensorParallel": 32}}, "at most 4096"),
        ({"parallelism": {"tensorParallel": 12}}, "must be a multiple"),
        (
            {"parallelism": {"tensorParallel": 16, "placementStrategy": "STRICT_PACK"}},
            "STRICT_PACK needs",
        ),
        ({"calibration": {"kvCache": {"search": {"minMultiplier": 17}}}}, "must not exceed"),
        ({"calibration": {"kvCache": {"granularity": "none", "search": {}}}}, "search needs"),
        ({"calibration": NO_KV, "quantization": FP8 | {"kvCache": {}}}, "kvCache needs"),
        ({"pods": {"merge": {"env": [{"name": "A"}]}}}, "either value or valueFrom"),
        ({"model": {"uri": "models/tiny"}}, "a local path"),
        ({"dataset": {"uri": "file://data/rows.jsonl"}}, "a local path"),
        ({"output": {"uri": "s3://artifacts/tiny", "modelUri": "/out"}}, "a local path"),
        (FROM | {"calibration": {"from": "old/calibration"}}, "a local path"),
        *((fields, "dataset is required") for fields in NEED_A_DATASET),
        ({"calibration": FROM["calibration"]}, "from needs quantization"),
        (
            FROM | {"output": {"uri": "s3://artifacts/new", "calibrationUri": "s3://artifacts/c"}},
            "remove output.calibrationUri",
        ),
        (
            {"quantization": {"scheme": "int8-dynamic", "format": "sglang", "kvCache": {}}},
            "holds no KV scales",
        ),
        ({"quantization": FP8 | {"kvCache": {"k": "dynamic"}}}, "needs the angelslim format"),
        ({"quantization": {"scheme": "w4a8", "groupSize": 64}}, "only a groupSize of 128"),
        ({"quantization": FP8 | {"groupSize": 128}}, "has no groups"),
        ({"quantization": {"scheme": "nvfp4", "groupSize": 32}}, "always has groups of 16"),
        (
            {"quantization": {"scheme": "fp8-block", "format": "fp8"} | OVERRIDE},
            "several schemes need the format",
        ),
        ({"quantization": FP8 | {"format": "modelopt"} | OVERRIDE}, "holds only these schemes"),
        (
            {"quantization": FP8 | {"format": "modelopt", "search": {"candidates": ["w8a16"]}}},
            "holds only these schemes",
        ),
        ({"quantization": FP8 | {"search": {"maxSize": "24 GB"}}}, "should match"),
        (
            {"quantization": FP8 | {"search": {}}, "verification": {"enabled": False}},
            "search needs a dataset, and verification",
        ),
        ({"verification": {"taskPath": "tasks"}}, "a local path"),
        ({"verification": {"tensorParallel": 12}}, "verification.tensorParallel above gpusPerNode"),
        (
            {
                "verification": {"tensorParallel": 16},
                "parallelism": {"placementStrategy": "STRICT_PACK"},
            },
            "rules out STRICT_PACK",
        ),
        ({"verification": {"dataset": {"uri": "held-out.jsonl"}}}, "a local path"),
        ({"verification": {"maxKl": -1}}, "should be greater than or equal to 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_spec_is_refused_in_words(cluster, fields, words):
    assert words in refusal(cluster, "bad", MINIMAL_SPEC | fields)


@pytest.mark.parametrize(
    ("scheme", "suitable", "unsuitable"),
    [
        ("fp8-static", "angelslim", "ascend"),
        ("fp8-dynamic", "fp8", "angelslim"),
        ("fp8-block", "fp8", "angelslim"),
        ("int8-static", "ascend", "sglang"),
        ("int8-dynamic", "sglang", "fp8"),
        ("int8-pdmix", "ascend", "compressed-tensors"),
        ("w8a16", "compressed-tensors", "fp8"),
        ("w4a8", "slimquant", "ascend"),
        ("w4a16", "compressed-tensors", "slimquant"),
    ],
)
def test_a_scheme_is_admitted_only_in_a_format_that_holds_it(cluster, scheme, suitable, unsuitable):
    def spec(format_):
        return MINIMAL_SPEC | {"quantization": {"scheme": scheme, "format": format_}}

    assert dry_run(cluster, "good", spec(suitable)).returncode == 0
    assert f"{scheme} needs one of these formats" in refusal(cluster, "bad", spec(unsuitable))


@pytest.mark.parametrize("fields", [FROM | {"dataset": None}, WITHOUT_DATA])
def test_a_job_with_stored_statistics_or_no_use_for_any_needs_no_dataset(cluster, fields):
    assert dry_run(cluster, "good", MINIMAL_SPEC | fields).returncode == 0


def test_a_checkpoint_may_span_whole_hosts_and_take_any_engine_argument(cluster, namespace):
    verification = {"tensorParallel": 16, "args": {"compilation_config": {"mode": 0}}}
    Job(
        cluster,
        namespace,
        "wide",
        MINIMAL_SPEC | {"quantization": FP8, "verification": verification},
    )

    stored = cluster.get("calibrationjob", "wide", namespace)["spec"]["verification"]
    assert verification.items() <= stored.items()


def test_a_name_too_long_for_a_label_is_refused(cluster):
    assert "at most 63 characters" in refusal(cluster, "a" * 64, MINIMAL_SPEC)


def test_a_new_job_has_its_defaults_and_reads_as_not_yet_seen(cluster, namespace):
    job = Job(cluster, namespace, "new", MINIMAL_SPEC)

    spec = cluster.get("calibrationjob", "new", namespace)["spec"]
    assert (spec["dataset"]["samples"], spec["parallelism"]["gpusPerNode"]) == (512, 8)
    assert spec["verification"]["enabled"] is True
    assert job.status() == {"observedGeneration": -1, "phase": "Pending", "gpus": 0}
    columns, row = map(str.split, job.kubectl("get").stdout.splitlines())
    assert columns == ["NAME", "PHASE", "REASON", "PROGRESS", "GPUS", "AGE"]
    assert row[:3] == ["new", "Pending", "0"]


def test_what_a_job_computes_cannot_be_edited_but_how_it_runs_can(cluster, namespace):
    spec = MINIMAL_SPEC | {"engine": {"args": {"block_size": 16}}}
    job = Job(cluster, namespace, "fixed", spec)

    for field, value in [
        ("dataset", {"samples": 8}),
        ("engine", {"args": {"block_size": 32}}),
        ("quantization", FP8),
        ("verification", {"maxKl": 1}),
    ]:
        assert f"{field} cannot be changed" in job.edit(check=False, **{field: value}).stderr
    job.edit(suspend=True, backoffLimit=9, activeDeadlineSeconds=60, pods={"image": "other"})
    cluster.apply(document("fixed", spec), namespace)

    assert cluster.get("calibrationjob", "fixed", namespace)["metadata"]["generation"] == 2
