"""Builds obstore's clients for one bucket: its endpoint, its CA and its credentials."""

import os
import ssl
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Final, Self

from obstore import exceptions
from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store

from quantcal_api.outcome import Cause
from quantcal_api.spec import Storage
from quantcal_worker.errors import StageError
from quantcal_worker.storage.address import BucketAddress, Service
from quantcal_worker.storage.credentials import may_have_credentials
from quantcal_worker.storage.failures import is_tls_refusal
from quantcal_worker.storage.patience import retry_config, retry_seconds

Store = AzureStore | GCSStore | S3Store


@dataclass(frozen=True)
class _Dialect:
    store: type[Store]
    endpoint_key: str
    endpoint_variables: tuple[str, ...]
    credential_keys: tuple[str, ...]


_DIALECTS: Final[dict[Service, _Dialect]] = {
    "s3": _Dialect(
        S3Store,
        "aws_endpoint_url_s3",  # Plain `endpoint` would lose to AWS_ENDPOINT_URL_S3.
        ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        ("access_key_id", "secret_access_key"),
    ),
    "gs": _Dialect(GCSStore, "base_url", ("GOOGLE_BASE_URL",), ("bearer_token",)),
    "az": _Dialect(
        AzureStore, "endpoint", ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"), ("token",)
    ),
}


@dataclass(frozen=True)
class Connection:
    address: BucketAddress
    endpoint: str | None
    """Unless it is the cloud's own."""
    certificates: str = field(repr=False)
    anonymous: bool
    retry_seconds: int | None

    @classmethod
    def to(cls, address: BucketAddress, settings: Storage) -> Self:
        stated = settings.endpoint if address.service == "s3" else None
        endpoint = stated or _variable(*_DIALECTS[address.service].endpoint_variables)
        if endpoint and not endpoint.startswith(("http://", "https://")):
            raise StageError(
                Cause.INVALID_SPEC, f"the endpoint {endpoint} must begin with https:// or http://"
            )
        anonymous = not may_have_credentials(address.service, custom_endpoint=bool(endpoint))
        return cls(address, endpoint, _certificates(settings), anonymous, retry_seconds())

    def client(self, **timeouts: str) -> Store:
        dialect = _DIALECTS[self.address.service]
        config: dict[str, Any] = {}
        if self.address.service == "s3":
            config["disable_bulk_delete"] = True  # Some S3-compatible services lack it.
        if self.address.service == "az":
            config |= _azure_account(self.address.host)
        if self.endpoint:
            config[dialect.endpoint_key] = self.endpoint.rstrip("/")
        if self.anonymous:
            # With these, no path through obstore can end at a metadata address.
            config |= dict.fromkeys(dialect.credential_keys, "anonymous")
            config["skip_signature"] = True
        options: Any = _options(self.endpoint, self.certificates) | timeouts
        retries = retry_config(self.retry_seconds)
        return dialect.store(
            self.address.name, client_options=options, retry_config=retries, **config
        )

    def check_certificate(self) -> None:
        if self.endpoint and self.endpoint.startswith("https://"):
            _shake_hands(self.endpoint, self.certificates)


@cache
def _shake_hands(endpoint: str, certificates: str) -> None:
    """obstore takes a refused certificate for a lost connection, and would retry it for minutes."""
    options: Any = _options(endpoint, certificates) | {"timeout": "5s"}
    try:
        HTTPStore(endpoint, client_options=options, retry_config={"max_retries": 0}).head("")
    except (exceptions.BaseError, OSError) as error:
        if is_tls_refusal(error):
            raise


def _options(endpoint: str | None, certificates: str) -> dict[str, Any]:
    options: dict[str, Any] = {"root_certificate": certificates} if certificates else {}
    return options | ({"allow_http": endpoint.startswith("http://")} if endpoint else {})


def _azure_account(host: str) -> dict[str, str]:
    # Those with shorter names are the Azure command line's, which obstore does not read.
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
    """Those to trust besides the system's. obstore reads SSL_CERT_FILE and SSL_CERT_DIR itself."""
    bundles = {"storage.caBundle": settings.ca_bundle} if settings.ca_bundle else {}
    if file := _variable("AWS_CA_BUNDLE"):
        try:
            bundles["AWS_CA_BUNDLE"] = Path(file).expanduser().read_text(errors="replace")
        except OSError as error:
            message = f"cannot read {file}, which AWS_CA_BUNDLE names: {error.strerror}"
            raise StageError(Cause.INVALID_SPEC, message) from error
    for origin, text in bundles.items():
        if not _is_pem(text):
            raise StageError(
                Cause.INVALID_SPEC,
                f"{origin} holds no readable certificate. It takes PEM text with its line breaks, "
                "which in YAML needs a `|` block",
            )
    return "\n".join(bundles.values())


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
