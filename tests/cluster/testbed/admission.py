"""What other platforms do to a new pod, for the namespaces and the pods that ask for it."""

from . import client

ASSIGNED_USER = 1_000_680_000
"""Like the ids that OpenShift assigns, it has no name and no home in any image."""

ASSIGNS_USERS = {"testbed/assigns-users": "true"}
"""On a namespace. As on OpenShift, its pods get a user id and an fsGroup, and group 0."""

_SIDECAR_LABEL = "testbed/sidecar"
_VERSION = "admissionregistration.k8s.io/v1beta1"

_ASSIGN_USER = f"""
    ["runAsUser", "fsGroup"].map(field, JSONPatch{{
        op: "add", path: "/spec/securityContext/" + field, value: {ASSIGNED_USER}
    }})
"""
_ASKS_FOR_NO_ID = """
    !has(object.spec.securityContext.runAsUser) && !has(object.spec.securityContext.fsGroup)
"""
_INJECT_SIDECAR = f"""
    [JSONPatch{{
        op: "add",
        path: "/spec/containers/"
            + (object.metadata.labels["{_SIDECAR_LABEL}"] == "first" ? "0" : "-"),
        value: Object.spec.containers{{
            name: "sidecar",
            image: object.spec.containers[0].image,
            command: ["sh", "-c", "trap 'exit 143' TERM; sleep infinity & wait"],
            securityContext: Object.spec.containers.securityContext{{
                allowPrivilegeEscalation: false,
                capabilities: Object.spec.containers.securityContext.capabilities{{drop: ["ALL"]}}
            }}
        }}
    }}]
"""


def sidecar(position):
    """The label of a pod that gets a sidecar that never ends, "first" or "last"."""
    return {_SIDECAR_LABEL: position}


def add():
    namespaces = {"namespaceSelector": {"matchLabels": ASSIGNS_USERS}}
    _add_policy("assign-user", namespaces, _ASSIGN_USER, when=_ASKS_FOR_NO_ID)
    pods = {"objectSelector": {"matchExpressions": [{"key": _SIDECAR_LABEL, "operator": "Exists"}]}}
    _add_policy("inject-sidecar", pods, _INJECT_SIDECAR)


def _add_policy(name, selector, patch, when="true"):
    creation = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "resources": ["pods"],
        "operations": ["CREATE"],
    }
    policy = {
        "matchConstraints": {"resourceRules": [creation], **selector},
        "matchConditions": [{"name": "applies", "expression": when}],
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": patch}}],
        "reinvocationPolicy": "Never",
    }
    specs = {
        "MutatingAdmissionPolicy": policy,
        "MutatingAdmissionPolicyBinding": {"policyName": name},
    }
    client.apply(
        {"apiVersion": _VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}
        for kind, spec in specs.items()
    )
