"""The ways in which a kernel rounds its input. Each gives back float values."""

import torch

FP8 = torch.float8_e4m3fn


def as_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(FP8).float() * scale


def as_int8(x, scale, offset=0):
    return ((x / scale + offset).round().clamp(-128, 127) - offset) * scale


def token_scale(x, largest):
    return (x.abs().amax(-1, keepdim=True) / largest).clamp(min=1e-30)


def fp8_by_token(x):
    return as_fp8(x, token_scale(x, 448))


def fp8_by_group(x):
    return torch.cat([fp8_by_token(group) for group in x.split(128, -1)], -1)


def int8_by_token(x):
    return as_int8(x, token_scale(x, 127))
