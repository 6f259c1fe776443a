"""A trial has vLLM build a model and load it on the meta device, with no weights and no GPU.

vLLM picks its platform once, and keeps what it builds in caches that a later engine would read.
So each trial has a process of its own, forked from one that has imported `preload`.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field

from quantcal_worker.engine.arguments import Arguments
from quantcal_worker.storage.tensor_stream import TensorMeta


@dataclass(frozen=True)
class Trial:
    sites: dict[str, bool] = field(default_factory=dict)
    """Whether vLLM quantizes each of the decoder's sites. It is empty if nothing was built."""
    error: str | None = None
    is_conclusive: bool = True
    """Whether a real engine would raise the error too. It may come of having no GPU or no data."""


def run_trial(arguments: Arguments, tensors: dict[str, TensorMeta] | None) -> Trial:
    """Builds what an engine with these arguments would, and loads `tensors` if there are any."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__name__}.preload"])
    with ProcessPoolExecutor(1, context) as process:
        try:
            return process.submit(_in_own_process, arguments, tensors).result()
        except BrokenProcessPool:
            return Trial(error="its process died, perhaps for lack of memory", is_conclusive=False)


def _in_own_process(arguments: Arguments, tensors: dict[str, TensorMeta] | None) -> Trial:
    from quantcal_worker.engine.trial.preload import meta_model

    return meta_model.try_loading(arguments, tensors)
