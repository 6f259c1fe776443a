"""The ways in which a kernel rounds its input. Each gives back float values."""

import torch

FP8 = torch.float8_e4m3fn
FP4_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def as_fp8(x, scale):
    scale = torch.as_tensor(scale, device=x.device)
    return (x / scale).clamp(-448, 448).to(FP8).float() * scale


def as_int8(x, scale, offset=0):
    scale = torch.as_tensor(scale, device=x.device)
    return ((x / scale + offset).round().clamp(-128, 127) - offset) * scale


def token_scale(x, largest):
    return (x.abs().amax(-1, keepdim=True) / largest).clamp(min=1e-30)


def fp8_by_token(x):
    return as_fp8(x, token_scale(x, 448))


def fp8_by_group(x):
    return torch.cat([fp8_by_token(group) for group in x.split(128, -1)], -1)


def as_fp4(x, scale):
    """A tie goes to the value with the even code."""
    steps = (x / scale).nan_to_num(0)
    above = sum(steps.abs() > middle for middle in (0.25, 1.25, 2.5, 5))
    above += sum(steps.abs() >= middle for middle in (0.75, 1.75, 3.5))
    return FP4_SIZES.to(x)[above] * steps.sign() * scale


def as_nvfp4(x, scale):
    """`scale` is the global one, as a multiplier."""
    groups = x.float().unflatten(-1, (-1, 16))
    return as_fp4(groups, as_fp8(token_scale(groups, 6), scale.item())).flatten(-2).to(x)


def as_mx(x, round_to, largest):
    """FlashInfer's kernels round each group's scale up to a power of two."""
    groups = x.float().unflatten(-1, (-1, 32))
    fraction, exponent = torch.frexp(token_scale(groups, largest))
    return round_to(groups, 2.0 ** (exponent - (fraction == 0.5).int())).flatten(-2).to(x)


def int8_by_token(x):
    return as_int8(x, token_scale(x, 127))
