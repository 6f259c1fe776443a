"""The checkpoint formats, one file for each kind of loader. `base` has their interface."""

from typing import Final

from quantcal_api import schemes
from quantcal_worker.quantization.formats.angelslim import AngelSlim
from quantcal_worker.quantization.formats.ascend import Ascend
from quantcal_worker.quantization.formats.base import Format
from quantcal_worker.quantization.formats.compressed_tensors import CompressedTensors
from quantcal_worker.quantization.formats.fp8 import Fp8
from quantcal_worker.quantization.formats.modelopt import ModelOpt
from quantcal_worker.quantization.formats.sglang import SgLang
from quantcal_worker.quantization.formats.slimquant import SlimQuant

FORMATS: Final[dict[schemes.FormatName, Format]] = {
    "compressed-tensors": CompressedTensors(),
    "fp8": Fp8(),
    "modelopt": ModelOpt(),
    "angelslim": AngelSlim(),
    "ascend": Ascend(),
    "sglang": SgLang(),
    "slimquant": SlimQuant(),
}
