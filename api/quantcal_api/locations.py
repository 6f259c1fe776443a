"""The paths, variables and URIs that the operator and the worker must agree on."""

from typing import Final

from quantcal_api.spec import Output, Spec

CLAIMS_DIR: Final = "/mnt/claims"
"""Each PersistentVolumeClaim that a job names is mounted in here, under its own name."""

CACHE_DIR_VARIABLE: Final = "QUANTCAL_CACHE_DIR"
"""The variable that names the folder for staged files, and for models if no claim caches them."""

RETRY_SECONDS_VARIABLE: Final = "QUANTCAL_STORAGE_RETRY_SECONDS"
"""The variable that says for how long a request to object storage is retried."""

NODE_IP_VARIABLE: Final = "QUANTCAL_NODE_IP"
"""The variable with this machine's address. Without it Ray and vLLM open a socket to find that."""

VERIFIES_ELSEWHERE_VARIABLE: Final = "QUANTCAL_VERIFIES_ELSEWHERE"
"""The variable that tells calibration's pods that verification may have other GPUs or images."""

NO_QUANTIZE_GPU_VARIABLE: Final = "QUANTCAL_NO_QUANTIZE_GPU"
"""The variable that tells `prepare`, which is not given `pods`, that quantize will have no GPU."""

NO_TELEMETRY: Final = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}

REPLICA_LABEL: Final = "quantcal.dev/replica"
"""A Ray node label. Nodes with the same value are replaced together, and so hold one replica."""

REPORT_DATA: Final = "report.json"
REPORT_PAGE: Final = "report.html"


def split_claim(uri: str) -> tuple[str, str] | None:
    """Returns the claim and the path inside it, or None if the URI is not a pvc:// one."""
    if not uri.startswith("pvc://"):
        return None
    claim, _, path = uri.removeprefix("pvc://").partition("/")
    return claim, path


def calibration_uri(output: Output) -> str:
    return output.calibration_uri or _under(output, "calibration")


def statistics_uri(spec: Spec) -> str | None:
    return calibration_uri(spec.output) if spec.calibrates else spec.calibration.from_


def model_uri(output: Output) -> str:
    return output.model_uri or _under(output, "model")


def report_uri(output: Output, *, staged: bool = False) -> str:
    return f"{staging_uri(output)}/{REPORT_PAGE}" if staged else _under(output, REPORT_PAGE)


def staging_uri(output: Output) -> str:
    """Returns the folder in which a job that replaces results keeps its own until it succeeds."""
    return f"{work_uri(output)}/next"


def work_uri(output: Output) -> str:
    return _under(output, "work")


def _under(output: Output, folder: str) -> str:
    return f"{output.uri.rstrip('/')}/{folder}"
