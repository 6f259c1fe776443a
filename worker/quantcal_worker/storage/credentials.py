"""Decides whether an object store's client may have credentials to sign its requests with.

With no credentials obstore asks the cloud's metadata address, which off that cloud only wastes
time. There, requests go unsigned instead: a public bucket works, and a private one says no at once.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from quantcal_worker.storage.address import Service

_FIRMWARE: Final = Path("/sys/class/dmi/id")


@dataclass(frozen=True)
class _Cloud:
    variables: tuple[str, ...]
    """The prefixes of the variables that give credentials, or say where to ask for them."""
    firmware: dict[str, str]
    """The firmware files that identify this cloud's machines, and the word that each holds."""
    advice: str
    login: str | None = None
    """The file that this cloud's command line leaves in the home folder, if obstore reads it."""


_CLOUDS: Final[dict[Service, _Cloud]] = {
    "s3": _Cloud(
        (
            *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_WEB_IDENTITY_TOKEN_FILE"),
            *("AWS_CONTAINER_CREDENTIALS_", "AWS_METADATA_ENDPOINT"),
        ),
        {"sys_vendor": "amazon", "bios_version": "amazon"},
        "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (~/.aws is not read, but "
        "`aws configure export-credentials --format env` prints them)",
    ),
    "gs": _Cloud(
        (
            *("GOOGLE_SERVICE_ACCOUNT", "SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS"),
            *("GOOGLE_BEARER_TOKEN", "GCE_METADATA_"),
        ),
        {"product_name": "google"},
        "set GOOGLE_SERVICE_ACCOUNT_KEY or GOOGLE_APPLICATION_CREDENTIALS, or run "
        "`gcloud auth application-default login`",
        login=".config/gcloud/application_default_credentials.json",
    ),
    "az": _Cloud(
        (
            *("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_MASTER_KEY"),
            *("AZURE_STORAGE_KEY", "AZURE_STORAGE_SAS_", "AZURE_STORAGE_TOKEN", "AZURE_CLIENT_"),
            *("AZURE_STORAGE_CLIENT_", "AZURE_STORAGE_USE_EMULATOR", "AZURE_USE_AZURE_CLI"),
            *("AZURE_CREDENTIAL_TYPE", "AZURE_MSI_", "AZURE_IDENTITY_", "IDENTITY_ENDPOINT"),
            "AZURE_FABRIC_",
        ),
        {"chassis_asset_tag": "7783-7084-3265-9085-8269-3286-77"},
        "set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN, or after `az login` "
        "AZURE_USE_AZURE_CLI=true",
    ),
}


def may_have_credentials(service: Service, *, custom_endpoint: bool) -> bool:
    cloud = _CLOUDS[service]
    if any(name.startswith(cloud.variables) and value for name, value in os.environ.items()):
        return True
    if cloud.login and Path(os.environ.get("HOME", "/"), cloud.login).exists():
        return True
    # A sandboxed pod cannot see its node's firmware.
    if "KUBERNETES_SERVICE_HOST" in os.environ and not custom_endpoint:
        return True
    for file, word in cloud.firmware.items():
        with suppress(OSError):
            if word in (_FIRMWARE / file).read_text(errors="replace").lower():
                return True
    return False


def advice(service: Service) -> str:
    return f"{_CLOUDS[service].advice}. In a cluster, storage.secretName gives the variables"
