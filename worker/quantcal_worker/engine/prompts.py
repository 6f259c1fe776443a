"""Turns a sample into a prompt for vLLM.

vLLM is given decoded pictures, and never a chat, a path or a URL, so it has nothing to fetch.
"""

from typing import Any

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.redact import one_line
from quantcal_worker.dataset.images import decode
from quantcal_worker.dataset.sample import Sample, common_start
from quantcal_worker.storage.backend import parallel_map


def prompt_of(llm: Any, sample: Sample) -> Any:
    """Has vLLM process the sample's images, and checks that it will run the planned tokens.

    The result is for the engine's `add_request`.
    """
    planned = sample.ids.tolist()
    if not sample.spans:
        return {"prompt_token_ids": planned}
    contents = parallel_map(lambda span: span.image.read(), sample.spans)
    given = {
        "prompt_token_ids": list(sample.unexpanded),
        "multi_modal_data": {"image": list(map(decode, contents))},
    }
    try:
        (prompt,) = llm.renderer.render_cmpl([given])
    except Exception as error:  # Each model's processor fails in its own way, and would again.
        message = f"vLLM cannot process a row with images: {one_line(error, 500)}"
        raise StageError(Cause.INVALID_MODEL, message) from error
    if (made := list(prompt["prompt_token_ids"])) != planned:
        raise StageError(
            Cause.INVALID_MODEL,
            f"vLLM makes {len(made):,} tokens of a row with images, and the model's processor "
            f"made {len(planned):,}. They differ from token {common_start(made, planned):,} "
            "on, so the plan does not hold. Remove engine.args.mm_processor_kwargs, or leave "
            "the images out",
        )
    return prompt
