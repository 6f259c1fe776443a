"""Makes the operator's requests to the API server, with plain manifests."""

import json
from http import HTTPStatus
from typing import Final

from kubernetes import client, config

from quantcal_api.job import API_VERSION, KIND, PLURAL
from quantcal_operator.common.manifest import Manifest

_TIMEOUT_SECONDS: Final = 30
_COLLECTIONS: Final = {
    KIND: (f"/apis/{API_VERSION}", PLURAL),
    "Event": ("/api/v1", "events"),
    "Job": ("/apis/batch/v1", "jobs"),
    "NetworkPolicy": ("/apis/networking.k8s.io/v1", "networkpolicies"),
    "Pod": ("/api/v1", "pods"),
    "RayCluster": ("/apis/ray.io/v1", "rayclusters"),
}


class ApiError(Exception):
    """The API server answered with an error."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Client:
    def __init__(self, api: client.ApiClient) -> None:
        self._api = api

    def get(self, kind: str, namespace: str, name: str) -> Manifest | None:
        return self._unless_missing("GET", f"{_path(kind, namespace)}/{name}", {})

    def find(self, kind: str, namespace: str, label: str, value: str) -> list[Manifest]:
        """Lists the objects that have a label. There are none if the kind is not installed."""
        return self._list(kind, namespace, {"labelSelector": f"{label}={value}"})

    def warnings_about(self, namespace: str, name: str) -> list[Manifest]:
        query = {"fieldSelector": f"involvedObject.name={name},type=Warning"}
        return self._list("Event", namespace, query)

    def create(self, manifest: Manifest) -> None:
        path = _path(manifest["kind"], manifest["metadata"]["namespace"])
        # Without Strict, a misspelt key in a user's affinity would be dropped silently.
        self._request("POST", path, {"fieldValidation": "Strict"}, manifest)

    def patch(self, kind: str, namespace: str, name: str, patch: Manifest) -> None:
        self._request("PATCH", f"{_path(kind, namespace)}/{name}", {}, patch)

    def delete(self, kind: str, namespace: str, name: str) -> None:
        # By default a deleted Job leaves its pods running.
        query = {"propagationPolicy": "Background"}
        self._unless_missing("DELETE", f"{_path(kind, namespace)}/{name}", query)

    def replace_status(self, manifest: Manifest) -> None:
        """Raises a conflict if the object has changed since `manifest` was read."""
        metadata = manifest["metadata"]
        path = f"{_path(manifest['kind'], metadata['namespace'])}/{metadata['name']}/status"
        self._request("PUT", path, {}, manifest)

    def _list(self, kind: str, namespace: str, query: dict[str, str]) -> list[Manifest]:
        found = self._unless_missing("GET", _path(kind, namespace), query)
        return found["items"] if found else []

    def _unless_missing(self, method: str, path: str, query: dict[str, str]) -> Manifest | None:
        try:
            return self._request(method, path, query)
        except ApiError as error:
            if error.code != HTTPStatus.NOT_FOUND:
                raise
            return None

    def _request(
        self, method: str, path: str, query: dict[str, str], body: Manifest | None = None
    ) -> Manifest:
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = self._api.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": content},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = self._api.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
        text = response.read().decode()
        if response.status >= HTTPStatus.BAD_REQUEST:
            raise ApiError(response.status, _message_in(text))
        answer: Manifest = json.loads(text)
        return answer


def connect() -> Client:
    """Connects as the pod's service account or, outside a cluster, as the kubeconfig says."""
    try:
        config.load_incluster_config()
    except config.ConfigException:
        config.load_kube_config()
    return Client(client.ApiClient())


def _path(kind: str, namespace: str) -> str:
    prefix, plural = _COLLECTIONS[kind]
    return f"{prefix}/namespaces/{namespace}/{plural}"


def _message_in(text: str) -> str:
    try:
        return str(json.loads(text)["message"])
    except (ValueError, KeyError):
        return text.strip()
