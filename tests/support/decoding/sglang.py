"""SGLang's w8a8_int8."""

import re

import torch

from tests.support.decoding.inputs import int8_by_token
from tests.support.decoding.names import experts_or_itself


def read(checkpoint, quantization):
    def matches(name, rule):
        if rule.startswith("re:"):
            return re.match(rule[3:], name)
        return f".{name}".endswith(f".{rule}")

    for module in checkpoint.linears:
        name = experts_or_itself(module)
        if not any(matches(name, rule) for rule in quantization.get("ignore", ())):
            read_int8_rows(checkpoint, module)


def read_int8_rows(checkpoint, module):
    codes = checkpoint.take(f"{module}.weight", torch.int8)
    scale = checkpoint.scale(f"{module}.weight_scale", (len(codes), 1))
    checkpoint.restore(module, codes, scale, (1, codes.shape[1]), int8_by_token)
