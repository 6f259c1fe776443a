"""Spells the name of one of vLLM's arguments as vLLM does."""

from pydantic.alias_generators import to_snake


def spell(name: object) -> str:
    """Turns `--max-num-seqs` or `maxNumSeqs` into `max_num_seqs`."""
    return to_snake(str(name).lstrip("-")).replace("-", "_")
