"""Packs FP4 (e2m1) values two to a byte, and MX scales (e8m0) one to a byte."""

from typing import Final

import torch

_MAGNITUDES: Final = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_EXPONENT_BIAS: Final = 127


def pack(values: torch.Tensor) -> torch.Tensor:
    """Takes FP4 values that are held as float8_e4m3fn. An even column goes in the low half."""
    held = values.view(torch.uint8)
    # The exponent and the first bit of the mantissa read 0, 12, 14, 15, ... for the magnitudes.
    rank = (held & 0x7F) >> 2
    codes = torch.where(rank > 12, rank - 12, rank // 12) | (held >> 4) & 8
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack(packed: torch.Tensor) -> torch.Tensor:
    """Returns the values as float32."""
    sizes = torch.tensor(_MAGNITUDES, dtype=torch.float32, device=packed.device)
    codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(-2)
    return torch.cat([sizes, -sizes])[codes.int()]


def to_e8m0(scales: torch.Tensor) -> torch.Tensor:
    """Takes powers of two as float32, whose exponent has the same bias."""
    return (scales.view(torch.int32) >> 23).to(torch.uint8)


def from_e8m0(exponents: torch.Tensor) -> torch.Tensor:
    return (exponents.float() - _EXPONENT_BIAS).exp2()
