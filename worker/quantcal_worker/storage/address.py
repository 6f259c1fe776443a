"""Parses a storage URI in any of its common spellings, or says how to write it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal
from urllib.parse import unquote

from huggingface_hub.utils import parse_hf_uri

from quantcal_api.locations import split_claim
from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.storage.mounts import claim_path

Service = Literal["s3", "gs", "az"]

_SERVICES: Final[dict[str, Service]] = {
    **dict.fromkeys(("s3", "s3a", "s3n"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "azure", "abfs", "abfss", "wasb", "wasbs"), "az"),
}


@dataclass(frozen=True)
class BucketAddress:
    service: Service
    name: str
    host: str = ""
    """Azure's ACCOUNT.blob.core.windows.net, if the URI gives it."""

    def may_be(self, other: "BucketAddress") -> bool:
        hosts = {self.host, other.host} - {""}
        return (self.service, self.name) == (other.service, other.name) and len(hosts) < 2


def parse(uri: str) -> tuple[BucketAddress | None, str]:
    """Returns the bucket and the prefix in it, or None and a path on this machine."""
    if on_claim := split_claim(uri):
        return None, str(_on_claim(uri, *on_claim))
    scheme, separator, rest = uri.partition("://")
    if not separator:
        return None, str(Path(uri).absolute())
    authority, _, path = rest.partition("/")
    if scheme.lower() == "file":
        if authority not in ("", "localhost"):
            raise _refusal(uri, "write file:///PATH, with three slashes, or just the path")
        return None, f"/{unquote(path)}"
    if not (service := _SERVICES.get(scheme.lower())):
        advice = "use s3://, gs://, az://, pvc:// or a local path here"
        if scheme.lower() in ("http", "https"):
            advice = f"links are not followed: {_advice_on_link(uri, advice)}"
        raise _refusal(uri, advice)
    name, _, host = authority.partition("@") if service == "az" else (authority, "", "")
    if not re.fullmatch(r"[\w.$-]+", name, re.ASCII):
        raise _refusal(uri, f"write {service}://BUCKET/PATH. A server goes in storage.endpoint")
    if host and not re.fullmatch(r"\w+\.(blob|dfs)\.[\w.-]+", host, re.ASCII):
        raise _refusal(uri, "write az://CONTAINER@ACCOUNT.blob.core.windows.net/PATH")
    return BucketAddress(service, name, host.replace(".dfs.", ".blob.")), _normalize(uri, path)


def _on_claim(uri: str, claim: str, path: str) -> Path:
    inside = _normalize(uri, f"{claim}/{path}").partition("/")[2]
    if claim in ("", ".") or not claim_path(claim).is_dir():
        raise _refusal(
            uri,
            f"the claim is not mounted at {claim_path(claim)}. Outside a cluster, set "
            "QUANTCAL_CLAIMS_DIR to a folder that holds one folder for each claim",
        )
    return claim_path(claim).absolute() / inside


def _normalize(uri: str, path: str) -> str:
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise _refusal(uri, "write the path without `..`")
    return "/".join(parts)


def _advice_on_link(link: str, otherwise: str) -> str:
    try:
        on_hub = parse_hf_uri(link).to_uri()
    except ValueError:
        return f"download it, or {otherwise}"
    return f"write {on_hub.replace('hf://models/', 'hf://')}"


def _refusal(uri: str, advice: str) -> StageError:
    return StageError(Cause.INVALID_SPEC, f"{uri}: {advice}")
