"""What the model's config rules out. Each refusal names values that would work."""

from quantcal_api.outcome import Cause
from quantcal_api.spec import KvQuantization
from quantcal_worker.errors import StageError
from quantcal_worker.planning.plan import Coverage, Device
from quantcal_worker.source.config import ModelConfig

DEFAULT_MAX_LENGTH = 16384


def check_tensor_parallel(config: ModelConfig, size: int) -> None:
    if problem := split_problem(config, size):
        working = ", ".join(map(str, working_sizes(config, size)))
        raise StageError(
            Cause.INVALID_PARALLELISM, f"tensorParallel {size} {problem}. These work: {working}"
        )


def working_sizes(config: ModelConfig, asked: int) -> list[int]:
    candidates = range(1, (config.query_heads or asked) + 1)
    return [size for size in candidates if not split_problem(config, size)]


def split_problem(config: ModelConfig, size: int) -> str | None:
    if config.query_heads and config.query_heads % size:
        return f"does not divide the model's {config.query_heads} attention heads"
    if config.kv_heads and config.kv_heads % size and size % config.kv_heads:
        return f"can neither split nor replicate the model's {config.kv_heads} KV heads"
    for part, width in (("MLP", config.mlp_width), ("expert", config.expert_width)):
        if width and width % size:
            return f"does not divide the model's {part} width of {width}"
    if size > 1 and (block := config.fp8_block_width):
        for part, width in config.split_input_widths.items():
            if width // size % block:
                return f"cuts through the FP8 blocks of {block} in the {part}, of width {width}"
    return None


def check_source_type(config: ModelConfig, uri: str, device: Device | None) -> None:
    """There is no device if the model will not be run."""
    if config.quantization and not config.fp8_block_width:
        raise StageError(
            Cause.INVALID_MODEL, f"{uri} is quantized already: use its 16-bit or block-FP8 original"
        )
    if config.fp8_block_width and device == "cpu":
        raise StageError(Cause.INVALID_MODEL, f"{uri} is block-FP8, which only runs on a GPU")


def check_kv_scales(asked: KvQuantization, coverage: Coverage, origin: str) -> None:
    sides = {"k": (asked.k, asked.k_granularity), "v": (asked.v, asked.v_granularity)}
    for side, (scaling, granularity) in sides.items():
        if scaling == "static" and coverage.kv_granularity == "none":
            raise StageError(
                Cause.INVALID_SPEC,
                f"quantization.kvCache needs {side}_cache ranges, and {origin} has none: remove "
                "it, or calibrate with a calibration.kvCache.granularity other than none",
            )
        if (scaling, granularity, coverage.kv_granularity) == ("static", "per-head", "per-tensor"):
            raise StageError(
                Cause.INVALID_SPEC,
                f"quantization.kvCache.{side}Granularity is per-head, but {origin} has per-tensor "
                "ranges: remove it, or calibrate with calibration.kvCache.granularity: per-head",
            )


def resolve_max_length(
    config: ModelConfig,
    asked: int | None,
    field: str = "dataset.maxLength",
    default: int = DEFAULT_MAX_LENGTH,
) -> int:
    limit = config.max_length
    if asked is None:
        return min(default, limit or default)
    if limit and asked > limit:
        raise StageError(
            Cause.INVALID_SPEC, f"{field} {asked} is above the model's limit: use {limit} or less"
        )
    return asked
