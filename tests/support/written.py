"""Takes a model through the real stages, and holds the result beside its source."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from quantcal_worker.stages.quantize import quantize
from tests.support.decoding import decode
from tests.support.jobs import without_lock, write_job
from tests.support.models import written_tensors
from tests.support.rows import write_token_rows
from tests.support.stored import prepare_and_merge

# Not read from the API's table, or a pair that went missing there would go untested with it.
FORMATS = {
    "fp8-static": ("compressed-tensors", "fp8", "modelopt", "angelslim"),
    "fp8-dynamic": ("compressed-tensors", "fp8"),
    "fp8-block": ("compressed-tensors", "fp8"),
    "int8-static": ("compressed-tensors", "ascend"),
    "int8-dynamic": ("compressed-tensors", "sglang", "ascend"),
    "int8-pdmix": ("ascend",),
    "w8a16": ("compressed-tensors",),
    "w4a8": ("slimquant",),
    "w4a16": ("compressed-tensors",),
    "nvfp4": ("compressed-tensors", "modelopt"),
    "nvfp4a16": ("compressed-tensors", "modelopt"),
    "mxfp4": ("compressed-tensors",),
    "mxfp8": ("compressed-tensors",),
}
PAIRS = [(scheme, form) for scheme, forms in FORMATS.items() for form in forms]
MICROSCALED = [pair for pair in PAIRS if pair[0].startswith(("nv", "mx"))]
PLAIN = {"smoothing": False, "clipping": False, "errorFeedback": False}
TOKENS = 512


@dataclass
class Written:
    model: Path
    folder: Path

    @cached_property
    def decoded(self):
        return decode(self.folder)

    @cached_property
    def source(self):
        return {name: tensor.float() for name, tensor in written_tensors(self.model).items()}

    @property
    def tensors(self):
        return written_tensors(self.folder)

    @property
    def files(self):
        return without_lock(self.folder)

    def document(self, name="config.json"):
        return json.loads((self.folder / name).read_text())


def small_job(folder, model, sections=(), **quantization):
    """With a single unit of calibration."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = write_token_rows(folder / "one-row.jsonl", [TOKENS])
    sections = {"dataset": {"samples": 1}, "quantization": quantization} | dict(sections)
    return write_job(folder, model, rows, **sections)


def write_checkpoint(folder, model, sections=(), **quantization):
    quantize(prepare_and_merge(small_job(folder, model, sections, **quantization)))
    return Written(model, folder / "out" / "model")


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def assert_within_half_a_step(written, scheme, source=None):
    decoded, source = written.decoded, source or written.source
    for module, step in decoded.steps.items():
        exact = source[f"{module}.weight"]
        if "fp8" in scheme:
            # Three mantissa bits, and a smallest step of 2^-9.
            step = step * ((exact.abs() / step).log2().floor() - 3).clamp(min=-9).exp2()
        if "fp4" in scheme:
            # One mantissa bit, and a smallest step of a half.
            step = step * ((exact.abs() / step).log2().floor() - 1).clamp(min=-1).exp2()
        error = (decoded.state[f"{module}.weight"] - exact).abs()
        # The margin is for float32's own rounding.
        assert (error <= 0.5001 * step).all(), module
