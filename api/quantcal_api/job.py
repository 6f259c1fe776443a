"""The CalibrationJob document, which users apply and every stage reads."""

from typing import Any, Final, Literal

from pydantic import Field

from quantcal_api.base import ApiModel
from quantcal_api.spec import Spec

GROUP: Final = "quantcal.dev"
VERSION: Final = "v1alpha1"
API_VERSION: Final = f"{GROUP}/{VERSION}"
KIND: Final = "CalibrationJob"
PLURAL: Final = "calibrationjobs"


class CalibrationJob(ApiModel):
    api_version: Literal["quantcal.dev/v1alpha1"]
    kind: Literal["CalibrationJob"]
    metadata: dict[str, Any] = Field(default_factory=dict)
    spec: Spec
    # A status is ignored, so that the output of `kubectl get -o yaml` runs on one machine.
    status: dict[str, Any] | None = None
