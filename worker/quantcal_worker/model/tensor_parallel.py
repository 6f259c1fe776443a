"""Tells which tensor-parallel sizes suit a model, and which KV heads each rank holds."""

from collections.abc import Sequence

from quantcal_api.outcome import Cause
from quantcal_api.spec import Parallelism
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.config import ModelConfig


def heads_of_rank(total: int, local: int, rank: int, ranks: int) -> range:
    """Returns the heads that a rank reports. Of several ranks with one head, the first does."""
    copies = max(1, local * ranks // total)
    if rank % copies:
        return range(0)
    first = rank // copies * local
    return range(first, first + local)


def heads_on_rank(heads: Sequence[float], rank: int, ranks: int) -> list[float]:
    """Returns the values of a rank's heads. With more ranks than heads, neighbours share one."""
    first = rank * len(heads) // ranks
    return list(heads[first : first + max(1, len(heads) // ranks)])


def check_expert_parallel(config: ModelConfig, parallelism: Parallelism) -> None:
    if parallelism.expert_parallel and not config.experts:
        raise StageError(
            Cause.INVALID_PARALLELISM,
            "parallelism.expertParallel is set, but the model has no routed experts: remove it",
        )


def check_tensor_parallel(config: ModelConfig, size: int, expert_parallel: bool = False) -> None:
    if problem := split_problem(config, size, expert_parallel):
        working = ", ".join(map(str, working_sizes(config, size, expert_parallel)))
        if config.experts and not split_problem(config, size, not expert_parallel):
            switched = "without" if expert_parallel else "with"
            working += f", or {size} {switched} parallelism.expertParallel"
        raise StageError(
            Cause.INVALID_PARALLELISM, f"tensorParallel {size} {problem}. These work: {working}"
        )


def working_sizes(config: ModelConfig, asked: int, expert_parallel: bool = False) -> list[int]:
    candidates = range(1, (config.query_heads or asked) + 1)
    return [size for size in candidates if not split_problem(config, size, expert_parallel)]


def split_problem(config: ModelConfig, size: int, expert_parallel: bool = False) -> str | None:
    """Says why the model cannot be split over this many ranks, if it cannot."""
    if config.query_heads and config.query_heads % size:
        return f"does not divide the model's {config.query_heads} attention heads"
    if config.kv_heads and config.kv_heads % size and size % config.kv_heads:
        return f"can neither split nor replicate the model's {config.kv_heads} KV heads"
    for key in config.family.split_keys:
        if (stated := config.number(key) or 1) > 1 and stated % size:
            return f"does not divide the model's {key} of {stated}"
    inputs = config.split_input_widths
    widths = {"MLP": config.mlp_width, "expert": config.expert_width}
    if expert_parallel and config.experts:
        # Some of vLLM's loaders give every rank the same number, and drop the remainder.
        if config.experts % size:
            return f"does not divide the model's {config.experts} experts"
        widths = {"MLP": config.mlp_width, "shared expert": inputs.get("shared experts")}
    for part, width in widths.items():
        if width and width % size:
            return f"does not divide the model's {part} width of {width}"
    if size > 1 and (block := config.fp8_block_width):
        for part, width in inputs.items():
            if width // size % block:
                return f"cuts through the FP8 blocks of {block} in the {part}, of width {width}"
    return None
