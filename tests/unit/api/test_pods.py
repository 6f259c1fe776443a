import pytest
from pydantic import ValidationError

from quantcal_api.pods import EnvVar, Pods, PodSettings, Role


def test_every_role_has_its_own_settings():
    assert set(Pods.model_fields) - set(PodSettings.model_fields) == {*Role, "rdma"}


def test_a_role_merges_maps_joins_lists_and_replaces_the_rest():
    pods = Pods.model_validate(
        {
            "image": "shared",
            "priorityClassName": "batch",
            "resources": {"requests": {"cpu": 1, "memory": "1Gi"}},
            "tolerations": [{"key": "spot"}],
            "merge": {
                "image": "own",
                "resources": {"requests": {"memory": "9Gi"}},
                "tolerations": [{"key": "large"}],
            },
        }
    )

    merge = pods.for_role(Role.MERGE)
    assert (merge.image, merge.priority_class_name) == ("own", "batch")
    assert merge.resources.requests == {"cpu": 1, "memory": "9Gi"}
    assert [toleration.key for toleration in merge.tolerations] == ["spot", "large"]
    assert pods.for_role(Role.HEAD).image == "shared"


def test_verify_starts_from_the_settings_of_calibrate_and_no_other_role_does():
    pods = Pods.model_validate(
        {
            "nodeSelector": {"zone": "a"},
            "calibrate": {"nodeSelector": {"pool": "h100"}, "runtimeClassName": "nvidia"},
            "verify": {"nodeSelector": {"pool": "h200"}},
        }
    )

    assert pods.for_role(Role.VERIFY).node_selector == {"zone": "a", "pool": "h200"}
    assert pods.for_role(Role.CALIBRATE).node_selector == {"zone": "a", "pool": "h100"}
    on_gpus = [role for role in Role if pods.for_role(role).runtime_class_name]
    assert on_gpus == [Role.CALIBRATE, Role.VERIFY]


@pytest.mark.parametrize(
    "sources", [{}, {"value": "", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}]
)
def test_a_variable_has_exactly_one_source(sources):
    with pytest.raises(ValidationError, match="either value or valueFrom"):
        EnvVar.model_validate({"name": "A", **sources})
