"""Which KV heads a tensor-parallel rank holds, and answers for."""

from collections.abc import Sequence


def heads_of_rank(total: int, local: int, rank: int, ranks: int) -> range:
    """Global indices. Where TP exceeds the heads, neighbours hold copies, and the first counts."""
    copies = max(1, local * ranks // total)
    if rank % copies:
        return range(0)
    first = rank // copies * local
    return range(first, first + local)


def heads_on_rank(heads: Sequence[float], rank: int, ranks: int) -> list[float]:
    """Where there are more ranks than heads, neighbours hold copies."""
    first = rank * len(heads) // ranks
    return list(heads[first : first + max(1, len(heads) // ranks)])
