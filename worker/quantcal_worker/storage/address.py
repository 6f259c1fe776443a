"""Reads a URI in the spellings that people paste, or says how to write it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal
from urllib.parse import parse_qs, unquote, urlsplit

from quantcal_api.locations import split_claim
from quantcal_api.outcome import Cause
from quantcal_worker.errors import StageError
from quantcal_worker.storage.mounts import claim_path

Service = Literal["s3", "gs", "az"]

_SERVICES: Final[dict[str, Service]] = {
    **dict.fromkeys(("s3", "s3a", "s3n"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "azure", "abfs", "abfss", "wasb", "wasbs"), "az"),
}

# A web link's host and path, and the URI that it stands for.
_LINKS: Final = {
    r"(?:huggingface|hf)\.co/(datasets/[^/]+/[^/]+)/(?:blob|resolve|tree)/[^/]+(.*)": r"hf://\1\2",
    r"(?:huggingface|hf)\.co/((?:datasets/)?[^/]+/[^/]+).*": r"hf://\1",
    r".*console\.aws\.amazon\.com/s3/(?:buckets|object)/([^/]+).*": r"s3://\1",
    r"s3[-.\w]*\.amazonaws\.com/(.+)": r"s3://\1",
    r"([^/]+)\.s3[-.\w]*\.amazonaws\.com(.*)": r"s3://\1\2",
    r"console\.cloud\.google\.com/storage/browser/(?:_details/)?([^;]+).*": r"gs://\1",
    r"storage\.(?:googleapis|cloud\.google)\.com/(.+)": r"gs://\1",
    r"(\w+)\.(?:blob|dfs)\.(core\.[^/]+)/([^/]+)(.*)": r"az://\3@\1.blob.\2\4",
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
    """The bucket and the prefix in it, or None and a path on this machine."""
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
            meant = _meant_by(uri)
            advice = f"write {meant}" if meant else f"download it, and {advice}"
            advice = f"links are not followed: {advice}"
        raise _refusal(uri, advice)
    name, _, host = authority.partition("@") if service == "az" else (authority, "", "")
    if not re.fullmatch(r"[\w.$-]+", name, re.ASCII):
        raise _refusal(uri, f"write {service}://BUCKET/PATH. A server goes in storage.endpoint")
    if host and not re.fullmatch(r"\w+\.(blob|dfs)\.[\w.-]+", host, re.ASCII):
        raise _refusal(uri, "write az://CONTAINER@ACCOUNT.blob.core.windows.net/PATH")
    return BucketAddress(service, name, host.replace(".dfs.", ".blob.")), _plain(uri, path)


def _on_claim(uri: str, claim: str, path: str) -> Path:
    inside = _plain(uri, f"{claim}/{path}").partition("/")[2]
    if claim in ("", ".") or not claim_path(claim).is_dir():
        raise _refusal(
            uri,
            f"the claim is not mounted at {claim_path(claim)}. Outside a cluster, set "
            "QUANTCAL_CLAIMS_DIR to a folder that holds one folder for each claim",
        )
    return claim_path(claim).absolute() / inside


def _plain(uri: str, path: str) -> str:
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise _refusal(uri, "write the path without `..`")
    return "/".join(parts)


def _meant_by(link: str) -> str | None:
    try:
        parts = urlsplit(link)
    except ValueError:
        return None
    for pattern, uri in _LINKS.items():
        if found := re.fullmatch(pattern, unquote(parts.netloc + parts.path)):
            # The AWS console has the path in its query.
            return "/".join([found.expand(uri), *parse_qs(parts.query).get("prefix", [])])
    return None


def _refusal(uri: str, advice: str) -> StageError:
    return StageError(Cause.INVALID_SPEC, f"{uri}: {advice}")
