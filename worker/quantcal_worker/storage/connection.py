"""Builds obstore's clients for one bucket: its endpoint, its CA and its credentials."""

import os
import re
import ssl
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, Final, Self

from obstore import exceptions
from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store

from quantcal_api.locations import RETRY_SECONDS_VARIABLE
from quantcal_api.outcome import Cause
from quantcal_api.spec import Storage
from quantcal_worker.common.errors import StageError
from quantcal_worker.storage.address import BucketAddress, Service
from quantcal_worker.storage.credentials import may_have_credentials
from quantcal_worker.storage.failures import is_tls_refusal

Store = AzureStore | GCSStore | S3Store

_VIRTUAL_HOSTED: Final = "AWS_VIRTUAL_HOSTED_STYLE_REQUEST"
_LONGEST_RETRY_SECONDS: Final = 240
"""obstore repeats a request without signing it again, and advises less than five minutes."""


@dataclass(frozen=True)
class _Provider:
    store: type[Store]
    endpoint_key: str
    endpoint_variables: tuple[str, ...]
    credential_keys: tuple[str, ...]


_PROVIDERS: Final[dict[Service, _Provider]] = {
    "s3": _Provider(
        S3Store,
        "aws_endpoint_url_s3",  # Plain `endpoint` would lose to AWS_ENDPOINT_URL_S3.
        ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        ("access_key_id", "secret_access_key"),
    ),
    "gs": _Provider(GCSStore, "base_url", ("GOOGLE_BASE_URL",), ("bearer_token",)),
    "az": _Provider(
        AzureStore, "endpoint", ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"), ("token",)
    ),
}


@dataclass(frozen=True)
class Connection:
    address: BucketAddress
    endpoint: str | None
    """The custom endpoint, or None for the cloud's own."""
    certificates: str = field(repr=False)
    anonymous: bool
    retry_seconds: int | None

    @classmethod
    def to(cls, address: BucketAddress, settings: Storage) -> Self:
        stated = settings.endpoint if address.service == "s3" else None
        endpoint = stated or _variable(*_PROVIDERS[address.service].endpoint_variables)
        if endpoint and not endpoint.startswith(("http://", "https://")):
            raise StageError(
                Cause.INVALID_SPEC, f"the endpoint {endpoint} must begin with https:// or http://"
            )
        if endpoint and address.service == "s3" and _is_virtual_hosted():
            endpoint = _with_bucket(endpoint, address.name)
        anonymous = not may_have_credentials(address.service, custom_endpoint=bool(endpoint))
        return cls(address, endpoint, _certificates(settings), anonymous, _retry_seconds())

    def client(self, **timeouts: str) -> Store:
        provider = _PROVIDERS[self.address.service]
        config: dict[str, Any] = {}
        if self.address.service == "s3":
            config["disable_bulk_delete"] = True  # Some S3-compatible services lack it.
        if self.address.service == "az":
            config |= _azure_account(self.address.host)
        if self.endpoint:
            config[provider.endpoint_key] = self.endpoint.rstrip("/")
        if self.anonymous:
            # With these, no path through obstore can end at a metadata address.
            config |= dict.fromkeys(provider.credential_keys, "anonymous")
            config["skip_signature"] = True
        options: Any = _options(self.endpoint, self.certificates) | timeouts
        retries = _retry_config(self.retry_seconds)
        return provider.store(
            self.address.name, client_options=options, retry_config=retries, **config
        )

    def check_certificate(self) -> None:
        if self.endpoint and self.endpoint.startswith("https://"):
            _check_tls(self.endpoint, self.certificates)


def _retry_seconds() -> int | None:
    if not (text := os.environ.get(RETRY_SECONDS_VARIABLE)):
        return None
    if not text.isdecimal():
        raise StageError(
            Cause.INVALID_SPEC, f"{RETRY_SECONDS_VARIABLE} takes whole seconds, not {text}"
        )
    return min(int(text), _LONGEST_RETRY_SECONDS)


def _retry_config(seconds: int | None) -> Any:
    """Returns None for obstore's ten quick retries, which suit someone at a terminal."""
    if seconds is None:
        return None
    # The waits stay short, so that work goes on soon after the store is back.
    waits = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=5), "base": 2}
    return {"retry_timeout": timedelta(seconds=seconds), "max_retries": 2**31, "backoff": waits}


@cache
def _check_tls(endpoint: str, certificates: str) -> None:
    """Fails at once on a refused certificate, which obstore would retry for minutes."""
    options: Any = _options(endpoint, certificates) | {"timeout": "5s"}
    try:
        HTTPStore(endpoint, client_options=options, retry_config={"max_retries": 0}).head("")
    except (exceptions.BaseError, OSError) as error:
        if is_tls_refusal(error):
            raise


def _options(endpoint: str | None, certificates: str) -> dict[str, Any]:
    options: dict[str, Any] = {"root_certificate": certificates} if certificates else {}
    return options | ({"allow_http": endpoint.startswith("http://")} if endpoint else {})


def _is_virtual_hosted() -> bool:
    """Reads the variable as obstore does."""
    return os.environ.get(_VIRTUAL_HOSTED, "").lower() in ("1", "true", "on", "yes", "y")


def _with_bucket(endpoint: str, bucket: str) -> str:
    """Puts the bucket in the host's name, which obstore does not do for a custom endpoint."""
    scheme, _, rest = endpoint.partition("://")
    if re.match(r"\[|[\d.]+(:|/|$)", rest):
        raise StageError(
            Cause.INVALID_SPEC,
            f"{_VIRTUAL_HOSTED} puts the bucket into the host's name, but {endpoint} is an IP "
            "address: use the service's name, or unset the variable",
        )
    return f"{scheme}://{bucket}.{rest}"


def _azure_account(host: str) -> dict[str, str]:
    # The shorter names are the Azure command line's, which obstore does not read.
    name = host.partition(".")[0] or _variable(
        "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"
    )
    if not name and not _variable("AZURE_STORAGE_USE_EMULATOR"):
        raise StageError(
            Cause.INVALID_SPEC,
            "az:// needs a storage account: set AZURE_STORAGE_ACCOUNT_NAME, or write "
            "az://CONTAINER@ACCOUNT.blob.core.windows.net/PATH",
        )
    config = {
        "account_name": name,
        "account_key": _variable("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"),
        "endpoint": host and f"https://{host}",
    }
    return {key: value for key, value in config.items() if value}


def _certificates(settings: Storage) -> str:
    """Returns the certificates to trust besides the system's. obstore reads SSL_CERT_* itself."""
    bundles = {"storage.caBundle": settings.ca_bundle} if settings.ca_bundle else {}
    if file := _variable("AWS_CA_BUNDLE"):
        try:
            bundles["AWS_CA_BUNDLE"] = Path(file).expanduser().read_text(errors="replace")
        except OSError as error:
            message = f"cannot read {file}, which AWS_CA_BUNDLE names: {error.strerror}"
            raise StageError(Cause.INVALID_SPEC, message) from error
    for origin, text in bundles.items():
        check_pem(origin, text)
    return "\n".join(bundles.values())


def check_pem(origin: str, text: str) -> None:
    if not _is_pem(text):
        raise StageError(
            Cause.INVALID_SPEC,
            f"{origin} holds no readable certificate. It takes PEM text with its line breaks, "
            "which in YAML needs a `|` block",
        )


@cache
def _is_pem(text: str) -> bool:
    try:
        # Bundles name their authorities in comments, in any script.
        plain = text.encode("ascii", "ignore").decode()
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=plain)
    except (ssl.SSLError, ValueError):
        return False
    return True


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
