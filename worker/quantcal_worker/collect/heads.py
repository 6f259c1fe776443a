"""Which KV heads a tensor-parallel rank answers for."""


def heads_of_rank(total: int, local: int, rank: int, ranks: int) -> range:
    """Global indices. Where TP exceeds the heads, neighbours hold copies, and the first counts."""
    copies = max(1, local * ranks // total)
    if rank % copies:
        return range(0)
    first = rank // copies * local
    return range(first, first + local)
