import json
import re

import pytest

from quantcal_api.job import CalibrationJob
from quantcal_api.outcome import PlanSummary
from quantcal_api.spec import Spec
from quantcal_api.stages import Stage
from quantcal_operator.resources.context import AttemptContext
from quantcal_operator.resources.network_policy import network_policy
from quantcal_operator.resources.owner import Owner
from quantcal_operator.resources.ray_cluster import ray_cluster as owned_ray_cluster
from quantcal_operator.resources.stage_job import stage_job
from tests.support.specs import MINIMAL_SPEC
from tests.unit.operator.world import PLAN


def context(model_gib=1, stage=Stage.CALIBRATE, labels=None, **spec):
    plan = PlanSummary.model_validate(PLAN | {"modelBytes": model_gib * 2**30})
    owner = Owner("team", "tiny", "uid-1")
    spec = Spec.model_validate(MINIMAL_SPEC | spec)
    return AttemptContext(owner, spec, "worker:1", stage, labels or {}, plan)


def ray_cluster(context):
    return owned_ray_cluster(context, policy={})


def templates(**spec):
    """Every kind of pod, by role."""
    cluster = ray_cluster(context(**spec))["spec"]
    jobs = [stage_job(context(stage=stage, **spec))["spec"]["template"] for stage in Stage]
    return {
        "head": cluster["headGroupSpec"]["template"],
        "calibrate": cluster["workerGroupSpecs"][0]["template"],
        **{pod["metadata"]["labels"]["quantcal.dev/role"]: pod for pod in jobs},
    }


def spanning_verification(**spec):
    """Its RayCluster, one of the workers, and the driver's Job."""
    verify = context(stage=Stage.VERIFY, verification={"tensorParallel": 16}, **spec)
    cluster = ray_cluster(verify)
    return cluster, cluster["spec"]["workerGroupSpecs"][0]["template"], stage_job(verify)


def container(template):
    return template["spec"]["containers"][0]


def reserved_gib(template):
    requests = container(template)["resources"]["requests"]
    return int(requests.get("ephemeral-storage", "0").removesuffix("Mi")) / 1024


def mount_at(template, path):
    """The mount and its volume, as one dict."""
    (mount,) = (each for each in container(template)["volumeMounts"] if each["mountPath"] == path)
    (volume,) = (each for each in template["spec"]["volumes"] if each["name"] == mount["name"])
    return mount | volume


def file_at(template, path):
    (item,) = mount_at(template, path)["downwardAPI"]["items"]
    return template["metadata"]["annotations"][item["fieldRef"]["fieldPath"].split("'")[1]]


def test_awkward_names_get_distinct_valid_resources():
    names = ["a" * 62 + "x", "a" * 62 + "y", "qwen2.5-7b", "7b", "a" * 27 + ".b", "same", "same"]
    resources = [
        Owner("team", name, f"uid-{i}").resource_name("vray-999") for i, name in enumerate(names)
    ]

    assert len(set(resources)) == len(names)
    assert all(re.fullmatch(r"[a-z][-a-z0-9]{0,48}[a-z0-9]", resource) for resource in resources)


@pytest.mark.parametrize(
    ("parallelism", "replicas", "hosts", "gpus"),
    [
        ({}, 1, 1, 1),
        ({"dataParallel": 2, "tensorParallel": 4}, 2, 1, 4),
        ({"dataParallel": 4, "tensorParallel": 16, "gpusPerNode": 8}, 4, 2, 8),
        ({"tensorParallel": 4, "placementStrategy": "STRICT_SPREAD"}, 1, 4, 1),
    ],
)
def test_worker_groups_follow_the_parallelism(parallelism, replicas, hosts, gpus):
    (group,) = ray_cluster(context(parallelism=parallelism))["spec"]["workerGroupSpecs"]

    assert (group["replicas"], group["numOfHosts"]) == (replicas, hosts)
    assert container(group["template"])["resources"]["limits"] == {"nvidia.com/gpu": gpus}
    assert group["rayStartParams"]["num-cpus"] == group["rayStartParams"]["num-gpus"] == str(gpus)


@pytest.mark.parametrize(("device", "holders"), [("auto", ["calibrate", "verify"]), ("cpu", [])])
def test_only_the_pods_that_run_the_model_hold_gpus(device, holders):
    pods = templates(engine={"device": device})

    assert [role for role, pod in pods.items() if container(pod)["resources"]["limits"]] == holders


def test_the_head_offers_nothing_holds_no_credentials_and_asks_no_cloud_where_it_is():
    head = ray_cluster(context(storage={"secretName": "s3"}))["spec"]["headGroupSpec"]

    assert head["rayStartParams"]["num-cpus"] == head["rayStartParams"]["num-gpus"] == "0"
    assert container(head["template"])["envFrom"] == []
    assert file_at(head["template"], "/home/quantcal/ray_bootstrap_config.yaml") == "{}"


def test_every_pod_has_shared_memory_and_no_token():
    for pod in templates().values():
        assert mount_at(pod, "/dev/shm")["emptyDir"] == {"medium": "Memory"}
        assert pod["spec"]["automountServiceAccountToken"] is False


def test_a_stage_reads_the_spec_from_a_file_with_its_device_settled():
    uri = 's3://data/$(HOME) "rows".jsonl'
    prepare = templates(dataset={"uri": uri})["prepare"]

    job = CalibrationJob.model_validate_json(file_at(prepare, container(prepare)["args"][1]))
    assert (job.spec.dataset.uri, job.spec.engine.device) == (uri, "cuda")
    assert "$(HOME)" not in json.dumps(prepare["spec"])


def test_quantize_is_an_indexed_job():
    quantization = {"scheme": "fp8-static", "parallelism": 8}
    spec = stage_job(context(stage=Stage.QUANTIZE, quantization=quantization))["spec"]

    assert (spec["completionMode"], spec["completions"], spec["parallelism"]) == ("Indexed", 8, 8)
    assert spec["backoffLimitPerIndex"] == 0  # The operator counts the retries.


def test_claims_are_writable_only_where_they_are_written():
    pods = templates(
        model={"uri": "pvc://models/tiny", "cacheClaim": "cache"},
        dataset={"uri": "pvc://team/rows.jsonl"},
        output={"uri": "pvc://team/out"},
        pods={"claims": [{"name": "certificates"}]},
    )

    def writable(role):
        claims = ("models", "cache", "team", "certificates")
        return {c for c in claims if not mount_at(pods[role], f"/mnt/claims/{c}")["readOnly"]}

    assert writable("prepare") == {"cache", "team"}
    assert writable("calibrate") == writable("quantize") == {"team"}


def test_the_claim_of_stored_statistics_is_only_read():
    pods = templates(
        dataset=None, calibration={"from": "pvc://old/stats"}, quantization={"scheme": "fp8-static"}
    )

    assert mount_at(pods["prepare"], "/mnt/claims/old")["readOnly"]
    assert mount_at(pods["quantize"], "/mnt/claims/old")["readOnly"]


@pytest.mark.parametrize(
    ("model", "calibrate_gib", "quantize_gib"),
    [
        ({"uri": "s3://models/large"}, 600.5, 0),
        ({"uri": "hf://org/large"}, 600.5, 0),
        ({"uri": "hf://org/large", "cacheClaim": "cache"}, 0, 0),
        ({"uri": "pvc://models/large"}, 0, 0),
    ],
)
def test_pods_reserve_the_disk_that_they_fill(model, calibrate_gib, quantize_gib):
    pods = templates(model_gib=600, model=model)

    assert reserved_gib(pods["calibrate"]) == calibrate_gib
    assert reserved_gib(pods["quantize"]) == quantize_gib


@pytest.mark.parametrize(
    ("model", "output", "gib"),
    [
        ({}, {}, 601),
        ({"cacheClaim": "cache"}, {}, 1),
        ({}, {"modelUri": "pvc://serving/large"}, 600.5),
        ({"uri": "pvc://models/large"}, {"uri": "pvc://results/large"}, 0),
    ],
)
def test_verification_reserves_disk_for_each_model_that_is_not_mounted(model, output, gib):
    spec = {"model": MINIMAL_SPEC["model"] | model, "output": MINIMAL_SPEC["output"] | output}
    _, worker, driver = spanning_verification(model_gib=600, **spec)
    pods = [templates(model_gib=600, **spec)["verify"], worker, driver["spec"]["template"]]

    assert [reserved_gib(pod) for pod in pods] == [gib, gib, 0]


@pytest.mark.parametrize(
    "fields",
    [
        {"verification": {"dataset": {"uri": "pvc://held/rows.jsonl"}}},
        {"dataset": {"uri": "pvc://held/rows.jsonl"}, "calibration": {"from": "s3://old/stats"}},
    ],
    ids=["its own", "what stored statistics left"],
)
def test_only_prepare_mounts_the_held_out_rows(fields):
    pods = templates(quantization={"scheme": "fp8-static"}, **fields)

    assert mount_at(pods.pop("prepare"), "/mnt/claims/held")["readOnly"]
    assert "/mnt/claims/held" not in json.dumps(pods)


def test_verification_s_gpus_are_placed_queued_and_pinned_as_calibration_s_but_not_its_driver():
    queue, on_gpus = "kueue.x-k8s.io/queue-name", {"nodeSelector": {"pool": "h100"}}
    cluster, worker, job = spanning_verification(
        labels={queue: "all"},
        pods={"rdma": True, "calibrate": on_gpus | {"labels": {queue: "gpus"}}},
    )
    driver = job["spec"]["template"]

    assert [each["metadata"]["labels"].get(queue) for each in (cluster, job)] == ["gpus", None]
    assert on_gpus.items() <= worker["spec"].items()
    assert "IPC_LOCK" in container(worker)["securityContext"]["capabilities"]["add"]
    assert "nodeSelector" not in driver["spec"]
    assert "IPC_LOCK" not in json.dumps(driver)


def test_a_default_request_gives_way_to_the_user_s_limit():
    merge = templates(pods={"resources": {"limits": {"memory": "1Gi"}}})["merge"]

    assert container(merge)["resources"] == {"requests": {"cpu": "1"}, "limits": {"memory": "1Gi"}}


def test_pod_settings_reach_their_pods():
    settings = {
        "serviceAccountName": "reader",
        "priorityClassName": "batch",
        "runtimeClassName": "nvidia",
        "schedulerName": "gang",
        "nodeSelector": {"pool": "h100"},
        "imagePullSecrets": [{"name": "registry"}],
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
    }
    pods = templates(pods={"calibrate": settings | {"image": "own", "imagePullPolicy": "Never"}})

    assert settings.items() <= pods["calibrate"]["spec"].items()
    assert {"image": "own", "imagePullPolicy": "Never"}.items() <= container(
        pods["calibrate"]
    ).items()
    assert not settings.keys() & pods["merge"]["spec"].keys()
    assert container(pods["merge"])["image"] == "worker:1"


def test_a_user_s_variables_are_literal_and_never_replace_ours():
    source = {"secretKeyRef": {"name": "hub", "key": "token"}}
    variables = [
        {"name": "TEXT", "value": "$(HOME)"},
        {"name": "HOME", "value": "/"},
        {"name": "HF_TOKEN", "valueFrom": source},
    ]
    env = container(templates(pods={"env": variables})["merge"])["env"]

    assert [each for each in env if each["name"] in ("TEXT", "HOME", "HF_TOKEN")] == [
        {"name": "TEXT", "value": "$$(HOME)"},
        {"name": "HOME", "value": "/home/quantcal"},
        {"name": "HF_TOKEN", "valueFrom": source},
    ]


@pytest.mark.parametrize("name", ["QUANTCAL_CACHE_DIR", "QUANTCAL_STORAGE_RETRY_SECONDS"])
def test_a_user_s_cache_folder_and_retry_time_replace_ours_in_every_pod(name):
    variable = {"name": name, "value": "7"}

    for role, pod in templates(pods={"env": [variable]}).items():
        assert [each for each in container(pod)["env"] if each["name"] == name] == [variable], role


@pytest.mark.parametrize("role", ["calibrate", "verify"])
@pytest.mark.parametrize("setting", [{"nodeSelector": {"pool": "h100"}}, {"image": "own"}])
def test_calibration_is_told_when_its_gpus_say_nothing_of_verification_s(role, setting):
    pod = templates(pods={role: setting})["calibrate"]

    names = [each["name"] for each in container(pod)["env"]]
    assert ("QUANTCAL_VERIFIES_ELSEWHERE" in names) == (role == "verify")


def test_a_user_s_labels_cannot_hide_a_pod_from_us_or_from_kuberay():
    labels = {"team": "a", "quantcal.dev/job": "other", "app.kubernetes.io/name": "mine"}

    assert templates(pods={"labels": labels})["head"]["metadata"]["labels"] == {
        "team": "a",
        "sidecar.istio.io/inject": "false",
        "quantcal.dev/job": "tiny",
        "quantcal.dev/job-uid": "uid-1",
        "quantcal.dev/role": "head",
        "quantcal.dev/attempt": "calibrate-1",
    }


def test_a_user_s_variables_cannot_turn_ray_s_token_off():
    pods = templates(pods={"env": [{"name": "RAY_AUTH_MODE", "value": "disabled"}]})

    for role in ("head", "calibrate", "driver"):
        modes = [each for each in container(pods[role])["env"] if each["name"] == "RAY_AUTH_MODE"]
        assert modes == [{"name": "RAY_AUTH_MODE", "value": "token"}]


def test_no_text_of_a_spec_is_among_the_words_that_kuberay_gives_a_shell():
    text = "; touch x"
    spec = {
        "model": {"uri": f"s3://models/{text}"},
        "engine": {"args": {"tokenizer": text}},
        "pods": {"image": text, "env": [{"name": "A", "value": text}], "labels": {"a": text}},
    }
    cluster = ray_cluster(context(**spec))["spec"]

    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert text not in json.dumps(group | {"template": None})
        assert not {"command", "args"} & container(group["template"]).keys()


def test_rdma_gives_ipc_lock_to_ray_s_workers_alone():
    pods = templates(pods={"rdma": True})
    added = {
        role: container(pod)["securityContext"]["capabilities"].get("add", [])
        for role, pod in pods.items()
    }

    assert "IPC_LOCK" in added.pop("calibrate")
    assert not any(added.values())


def test_kueue_s_label_goes_on_every_workload_but_the_driver_and_on_no_pod():
    queue = "kueue.x-k8s.io/queue-name"
    asked = {
        "labels": {queue: "all", "app.kubernetes.io/instance": "tracked-by-argo"},
        "pods": {"calibrate": {"labels": {queue: "gpus"}}},
    }
    jobs = {stage: stage_job(context(stage=stage, **asked)) for stage in Stage}
    workloads = jobs | {"ray": ray_cluster(context(**asked))}

    assert {name: each["metadata"]["labels"].get(queue) for name, each in workloads.items()} == {
        "prepare": "all",
        "ray": "gpus",
        "calibrate": None,
        "merge": "all",
        "search": "all",
        "quantize": "all",
        "verify": "gpus",
    }
    assert "tracked-by-argo" not in json.dumps(workloads)
    assert "kueue" not in json.dumps(templates(**asked))


def test_volcano_s_queue_reaches_kuberay_and_the_pods_of_plain_jobs():
    asked = {"pods": {"schedulerName": "volcano", "labels": {"volcano.sh/queue-name": "research"}}}
    merge = templates(**asked)["merge"]

    assert (
        ray_cluster(context(**asked))["metadata"]["labels"]["volcano.sh/queue-name"] == "research"
    )
    assert merge["spec"]["schedulerName"] == "volcano"
    assert merge["metadata"]["annotations"]["scheduling.volcano.sh/queue-name"] == "research"


def test_the_network_policy_admits_the_job_s_ray_pods_and_the_operator_to_one_port():
    policy = network_policy(context(), "quantcal-system")["spec"]
    (roles,) = policy["podSelector"]["matchExpressions"]
    selected = {
        role
        for role, pod in templates().items()
        if policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        and pod["metadata"]["labels"][roles["key"]] in roles["values"]
    }
    peers, operator = policy["ingress"]
    arguments = container(templates()["driver"])["args"]

    assert selected == {"head", "calibrate", "driver", "verify"}
    assert peers == {"from": [{"podSelector": policy["podSelector"]}]}
    assert [str(each["port"]) for each in operator["ports"]] == [
        arguments[arguments.index("--progress-port") + 1]
    ]


def test_gpus_asked_for_all_pods_reach_none_and_the_quantizer_may_ask_for_its_own():
    def gpus(count):
        return {"resources": {"limits": {"nvidia.com/gpu": count}}}

    pods = templates(pods=gpus(8) | {"quantize": gpus(2)})
    limits = {role: container(pod)["resources"]["limits"] for role, pod in pods.items()}

    assert {role: each["nvidia.com/gpu"] for role, each in limits.items() if each} == {
        "calibrate": 1,
        "quantize": 2,
        "verify": 1,
    }


def test_no_pod_names_a_user_or_a_group_unless_it_is_asked_to():
    """OpenShift's restricted-v2 refuses ids outside the namespace's range."""
    assert not re.search('runAsUser|runAsGroup|fsGroup"|supplemental', json.dumps(templates()))


def test_ids_are_set_for_all_pods_or_for_one_role():
    shared = {"runAsUser": 2000, "runAsGroup": 0, "supplementalGroups": [7]}
    own = {"fsGroup": 3000, "supplementalGroups": [8]}
    pods = templates(pods={"securityContext": shared, "merge": {"securityContext": own}})
    head, merge = (pods[role]["spec"]["securityContext"] for role in ("head", "merge"))

    assert (shared | {"runAsNonRoot": True}).items() <= head.items()
    assert "fsGroup" not in head
    assert merge == head | {"fsGroup": 3000, "supplementalGroups": [7, 8]}


@pytest.mark.parametrize(
    ("part", "name", "default", "other"),
    [
        ("labels", "sidecar.istio.io/inject", "false", "true"),
        ("annotations", "linkerd.io/inject", "disabled", "enabled"),
        ("annotations", "karpenter.sh/do-not-disrupt", "true", "false"),
        ("annotations", "cluster-autoscaler.kubernetes.io/safe-to-evict", "false", "true"),
    ],
)
def test_meshes_and_autoscalers_leave_every_pod_alone_unless_told(part, name, default, other):
    def values(**spec):
        return {pod["metadata"][part][name] for pod in templates(**spec).values()}

    assert (values(), values(pods={part: {name: other}})) == ({default}, {other})


@pytest.mark.parametrize("queue", ["kai.scheduler/queue", "volcano.sh/queue-name"])
@pytest.mark.parametrize("on_the_job", [True, False], ids=["on the job", "on its workers"])
def test_the_driver_is_in_its_workers_queue_under_kai_and_volcano(queue, on_the_job):
    labels = {"labels": {queue: "research"}}
    job = stage_job(context(**labels if on_the_job else {"pods": {"calibrate": labels}}))

    for metadata in (job["metadata"], job["spec"]["template"]["metadata"]):
        assert metadata["labels"][queue] == "research"
