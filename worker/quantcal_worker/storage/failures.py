"""Classifies storage errors by whether a retry can help, and names the fix.

obstore reports most failures as GenericError, so their text has to be read.
"""

import errno
import re
from typing import Final

from obstore import exceptions

from quantcal_api.outcome import Cause
from quantcal_worker.storage import credentials
from quantcal_worker.storage.address import Service

_TLS: Final = {
    "CaUsedAsEndEntity": "the server's certificate is marked as a CA's, which is not accepted: "
    "give the server one with CA:FALSE",
    "NotValidForName": "the server's certificate is for another name: use an endpoint that its "
    "subjectAltName lists",
    "ExpiredContext": "the server's certificate has expired: renew it",
    "InvalidCertificate(": "the server's certificate is not trusted: put its CA's certificate in "
    "storage.caBundle, or name that file in AWS_CA_BUNDLE or SSL_CERT_FILE",
    "InvalidContentType": "the server does not speak TLS: begin the endpoint with http://",
}
_REGION: Final = "the bucket is in another region: set AWS_REGION"
_NO_BUCKET: Final = "there is no such bucket: check its name, or create it"
_MISTAKES: Final = _TLS | {
    "HTTP request to an HTTPS server": "the server speaks TLS: begin the endpoint with https://",
    "without LOCATION": _REGION,
    "AuthorizationHeaderMalformed": _REGION,
    "NoSuchBucket": _NO_BUCKET,
    "ContainerNotFound": _NO_BUCKET,
}
_MISSPELT: Final = (
    "InvalidBucketName",
    "InvalidResourceName",
    "Missing AccessKey",
    "Missing Secret",
)
_DENIED: Final = (
    *("403 Forbidden", "401 Unauthorized", "Read-only file system"),
    *("ExpiredToken", "InvalidToken", "NoAuthenticationInformation", "PublicAccessNotPermitted"),
)
_UNSUPPORTED: Final = (errno.ENOSYS, errno.ENOTSUP)
_NO_RENAME: Final = (
    "its file system cannot rename a file, which is how each file appears whole or not at all. "
    "If it is a mounted bucket, as with Mountpoint for S3, name the bucket itself: s3://BUCKET/PATH"
)
_FROM_A_METADATA_ADDRESS: Final = re.compile(
    "/latest/api/token|/latest/meta-data/|/computeMetadata/|/metadata/identity/"
)


def is_tls_refusal(error: Exception) -> bool:
    return any(sign in str(error) for sign in _TLS)


def is_missing_file(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError) and not any(s in str(error) for s in _MISTAKES)


def diagnose(error: Exception, service: Service | None, *, anonymous: bool) -> tuple[Cause, str]:
    # obstore appends a dump of the Rust error after an empty line, and only that has TLS's reason.
    whole = str(error)
    text = " ".join(whole.partition("\n\n")[0].split())
    if advice := next((advice for sign, advice in _MISTAKES.items() if sign in whole), None):
        return Cause.INVALID_SPEC, advice
    # Only the error of a call on two paths has a second name.
    if isinstance(error, OSError) and error.filename2 and error.errno in _UNSUPPORTED:
        return Cause.INVALID_SPEC, _NO_RENAME
    if isinstance(error, NotADirectoryError | FileExistsError):
        return Cause.INVALID_SPEC, "a file stands where this path needs a folder"
    if isinstance(error, IsADirectoryError):
        return Cause.INVALID_SPEC, "a folder stands where this file belongs"
    refusals = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError, PermissionError)
    denied = isinstance(error, refusals) or any(sign in text for sign in _DENIED)
    cause = Cause.STORAGE_DENIED if denied else Cause.STORAGE_FAULT
    if service and ((denied and anonymous) or _FROM_A_METADATA_ADDRESS.search(text)):
        return cause, f"no credentials were found: {credentials.advice(service)}. {text}"
    is_transient = isinstance(
        error, exceptions.GenericError | exceptions.PreconditionError | OSError
    )
    if not denied and (not is_transient or any(sign in text for sign in _MISSPELT)):
        return Cause.INVALID_SPEC, text
    return cause, text
