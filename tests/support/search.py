"""Runs the KV scale search by its definition, with no histogram."""

import math

import torch


def search_errors(values, amax, search):
    """Brute force: quantizes every raw value at every candidate. Returns {multiplier: error}."""
    low, high, steps = search["minMultiplier"], search["maxMultiplier"], search["steps"]
    errors = {}
    for step in range(steps):
        multiplier = low * math.pow(high / low, step / (steps - 1))
        scale = 2 * amax / 448 * multiplier
        restored = (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        errors[multiplier] = float((values.float() - restored).double().square().sum())
    return errors
