"""A Kubernetes object as plain JSON, and how to read the conditions in its status."""

from typing import Any

Manifest = dict[str, Any]


def condition(manifest: Manifest, kind: str, status: str) -> Manifest | None:
    conditions: list[Manifest] = manifest.get("status", {}).get("conditions") or []
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), None)


def condition_message(manifest: Manifest, kind: str, status: str) -> str | None:
    found = condition(manifest, kind, status)
    return None if found is None else str(found.get("message") or found.get("reason", ""))
