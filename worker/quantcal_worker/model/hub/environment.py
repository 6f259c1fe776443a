"""Configures the Hub's clients through the environment, which is all that hf_xet reads.

The settings hold for this process and its children. Each Ray actor makes them for itself.
"""

import atexit
import os
import ssl
import tempfile
import threading
from pathlib import Path
from typing import Final

from huggingface_hub import close_session

from quantcal_api.spec import Storage
from quantcal_worker.storage.connection import check_pem

# hf_xet sizes these by the machine's memory, at several GB, while `prepare` requests 2 GiB.
_XET_BUFFERS: Final = {
    "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_SIZE": "256mb",
    "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_PERFILE_SIZE": "32mb",
    "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_LIMIT": "512mb",
}
_XET_CHOICES: Final = (*_XET_BUFFERS, "HF_XET_HIGH_PERFORMANCE", "HF_XET_HP")
_CERT_FILE: Final = "SSL_CERT_FILE"
# These are Debian's and Red Hat's, for a Python that was built to look elsewhere.
_SYSTEM_BUNDLES: Final = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
)
_LOCK: Final = threading.Lock()


def configure_hub(settings: Storage) -> None:
    with _LOCK:
        if not any(map(os.environ.get, _XET_CHOICES)):
            os.environ.update(_XET_BUFFERS)
        if settings.ca_bundle:
            check_pem("storage.caBundle", settings.ca_bundle)
            _trust(settings.ca_bundle.encode())


def _trust(bundle: bytes) -> None:
    """Points SSL_CERT_FILE at a new file, with the bundle and the roots trusted so far."""
    roots = _trusted_roots()
    if os.environ.get(_CERT_FILE) and bundle in roots:
        return
    with tempfile.NamedTemporaryFile(prefix="quantcal-", suffix=".pem", delete=False) as file:
        file.write(roots + b"\n" + bundle)
    atexit.register(Path(file.name).unlink, missing_ok=True)
    os.environ[_CERT_FILE] = file.name
    close_session()


def _trusted_roots() -> bytes:
    paths = ssl.get_default_verify_paths()
    if os.environ.get(_CERT_FILE):
        files = [Path(os.environ[_CERT_FILE])]
    else:
        files = sorted(Path(paths.capath).glob("????????.[0-9]")) if paths.capath else []
        if not os.environ.get("SSL_CERT_DIR"):
            files += map(Path, (paths.openssl_cafile, *_SYSTEM_BUNDLES))
    return b"\n".join(
        file.read_bytes() for file in dict.fromkeys(map(Path.resolve, files)) if file.is_file()
    )
