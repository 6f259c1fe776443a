"""Gemma 3n, which has alternating updates (AltUp) and inputs of its own for each layer."""

import re
from typing import Final

from quantcal_worker.model.families.base import Family

_IN_SELF_DECODER: Final = re.compile(r"(?=\.(per_layer_model_projection|altup_projections\.\d+)$)")


class Gemma3n(Family):
    # These are a few weights each, and vLLM keeps a constant in the type of the first one's.
    never_quantized = (
        *Family.never_quantized,
        *("altup.modality_router", "altup.prediction_coefs", "altup.correction_coefs"),
    )
    calls_per_token = {"altup.modality_router": 2}

    def loader_names(self, fused: str) -> tuple[str, ...]:
        """vLLM keeps a few of these modules one level further down."""
        return (_IN_SELF_DECODER.sub(".self_decoder", fused),)


class Gemma3nText(Gemma3n):
    architecture = "Gemma3nForCausalLM"
