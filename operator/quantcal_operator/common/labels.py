"""The labels and names that `resources` writes on a manifest and `observed` reads back."""

from typing import Final

from quantcal_api.job import GROUP

JOB_LABEL: Final = f"{GROUP}/job"
UID_LABEL: Final = f"{GROUP}/job-uid"
ROLE_LABEL: Final = f"{GROUP}/role"
ATTEMPT_LABEL: Final = f"{GROUP}/attempt"
SETTINGS_ANNOTATION: Final = f"{GROUP}/pod-settings"

CONTAINER: Final = "worker"
"""The name of quantcal's container in every pod. An injected sidecar may come before it."""


def attempt_label(stage: str, number: int) -> str:
    return f"{stage}-{number}"
