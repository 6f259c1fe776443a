"""SGLang's `w8a8_int8`: INT8 rows, with inputs quantized for each token as they come."""

from collections.abc import Mapping

from quantcal_worker.checkpoint import modules
from quantcal_worker.checkpoint.formats.base import Contents, Document, Format, KvForm


class SgLang(Format):
    SERVER = "python -m sglang.launch_server --model-path {model} --tp-size {size}"

    def settings(self, contents: Contents) -> Document:
        ignored = contents.selection.ignored_names
        return {"quantization_config": {"quant_method": "w8a8_int8", "ignore": ignored}}

    def unknown_to_vllm(self, kv_cache: Mapping[str, KvForm]) -> str | None:
        return "the sglang format"

    def objection(self, contents: Contents) -> str | None:
        if experts := next(filter(None, map(modules.experts_of, contents.selection.ignored)), None):
            return f"cannot leave routed experts unquantized, as {experts} would be"
        return None
