"""SGLang's `w8a8_int8`: INT8 rows, with inputs quantized for each token as they come."""

from quantcal_worker.model.families.base import Family
from quantcal_worker.model.names import experts_of
from quantcal_worker.quantization.formats.base import Document, Format
from quantcal_worker.quantization.plan import QuantizationPlan


class SgLang(Format):
    SERVER = "python -m sglang.launch_server --model-path {model} --tp-size {size}"
    EXPERT_PARALLEL = "--ep-size {size}"

    def config(self, plan: QuantizationPlan) -> Document:
        return {"quantization_config": {"quant_method": "w8a8_int8", "ignore": plan.ignore_list}}

    def unknown_to_vllm(self, plan: QuantizationPlan) -> str | None:
        return "the sglang format"

    def unsupported_reason(self, plan: QuantizationPlan, family: Family) -> str | None:
        if experts := next(filter(None, map(experts_of, plan.ignored)), None):
            return f"cannot leave routed experts unquantized, as {experts} would be"
        return None
