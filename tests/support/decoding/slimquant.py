"""SlimQuant's W4A8: four bits in routed experts, and eight elsewhere."""

import torch

from tests.support.decoding.inputs import int8_by_token
from tests.support.decoding.names import EXPERT, ROUTER
from tests.support.decoding.sglang import read_int8_rows


def read(checkpoint, quantization):
    """This loader reads no ignore list."""
    assert quantization["activation_scheme"] == "dynamic"
    for module in checkpoint.linears:
        if EXPERT.fullmatch(module):
            codes = unpack_slimquant(checkpoint.take(f"{module}.weight", torch.int8))
            scale = 16 * checkpoint.scale(f"{module}.weight_scale", (len(codes), 1))
            checkpoint.restore(module, codes, scale, (1, codes.shape[1]), int8_by_token)
        elif module != "lm_head" and not ROUTER.fullmatch(module):
            read_int8_rows(checkpoint, module)


def unpack_slimquant(packed):
    """Two's complement nibbles. The even column is the high one."""
    return torch.stack([packed >> 4, (packed << 4) >> 4], -1).flatten(-2)
