"""Finds the tensor-parallel sizes at which an engine can load the checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Final

from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.names import experts_of, kind_of
from quantcal_worker.model.tensor_parallel import split_problem
from quantcal_worker.quantization.formats.base import Format
from quantcal_worker.quantization.plan import FusedModule
from quantcal_worker.storage.safetensors import StoredTensor

_LARGEST_SIZE: Final = 64
_ROW_PARALLEL: Final = ("o_proj", "out_proj", "down_proj")
_COLUMN_PARALLEL: Final = (
    *("qkv_proj", "q_proj", "q_b_proj", "gate_up_proj", "up_proj"),
    *("in_proj", "in_proj_qkvz"),
)

_Shapes = tuple[tuple[int, ...], ...]


def obstacles(
    config: ModelConfig,
    tensors: Mapping[str, StoredTensor],
    modules: Sequence[FusedModule],
    format_: Format,
    expert_parallel: bool,
) -> dict[int, str | None]:
    """For each size that suits the unquantized model, returns why it does not suit this one."""
    plain = config.unquantized()
    # One of each sort is enough, and a large model has tens of thousands.
    examples: dict[object, tuple[FusedModule, _Shapes]] = {}
    for module in modules:
        shapes = tuple(tensors[f"{member}.weight"].shape for member in module.members)
        sort = (_leaf(module), kind_of(module.name), module.scheme, shapes)
        examples.setdefault(sort, (module, shapes))

    def first_obstacle(size: int) -> str | None:
        for module, shapes in examples.values():
            is_whole = expert_parallel and experts_of(module.name)
            if obstacle := _obstacle(module, shapes, 1 if is_whole else size, plain, format_):
                return obstacle
        return None

    sizes = range(1, min(config.query_heads or 1, _LARGEST_SIZE) + 1)
    suitable = (size for size in sizes if not split_problem(plain, size, expert_parallel))
    return {size: first_obstacle(size) for size in suitable}


def _obstacle(
    module: FusedModule, shapes: _Shapes, size: int, config: ModelConfig, format_: Format
) -> str | None:
    rows, columns = format_.shard_multiples(module)
    by_input, by_output = _leaf(module) in _ROW_PARALLEL, _leaf(module) in _COLUMN_PARALLEL
    # A last block may be short, unless something follows it.
    ragged = module.scheme.weights.strategy == "block"
    if ragged and experts_of(module.name) and module.members[0].endswith(".up_proj"):
        # Experts with no gate are loaded neither with a short block nor with finer ones.
        ragged, (rows, _) = False, module.scheme.weights.block_structure or (rows, columns)
    inputs = shapes[0][1] // (size if by_input else 1)
    if inputs % columns and not (ragged and (size == 1 or not by_input)):
        return f"{module.name} would have {inputs} inputs on each GPU, not a multiple of {columns}"
    # Members are sorted by name, but the engine puts kv_a_proj_with_mqa after q_a_proj.
    last = module.members[0 if _leaf(module) == "fused_qkv_a_proj" else -1]
    for member, (outputs, _) in zip(module.members, shapes, strict=True):
        is_kv = member.endswith((".k_proj", ".v_proj"))
        ways = min(size, config.kv_heads or size) if is_kv else size
        outputs //= ways if by_output else 1
        is_last = member == last and (size == 1 or not by_output)
        if outputs % rows and not (ragged and is_last):
            return f"{member} would have {outputs} outputs on each GPU, not a multiple of {rows}"
    return None


def _leaf(module: FusedModule) -> str:
    return module.name.rpartition(".")[2]
