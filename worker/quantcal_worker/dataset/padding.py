"""Finds the padding in a row that has no attention mask."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from quantcal_worker.model.config import ModelConfig

_LONG_RUN = 8
"""Packed documents meet with up to two end tokens, and text repeats no token this often."""


@dataclass(frozen=True)
class Padding:
    """Strips runs of padding. A run's token and position decide how much of the run is real."""

    pad: frozenset[int]
    bos: frozenset[int]
    eos: frozenset[int]
    opening: frozenset[int]
    """The BOS tokens that a text begins with. Some models name their pad token as an unused BOS."""
    special: Mapping[int, str] | None
    """The text of each special token by its id, or None if the model has no tokenizer."""

    @classmethod
    def of(cls, config: ModelConfig, tokenizer: Any | None) -> Self:
        def token_ids(name: str) -> frozenset[int]:
            parts = (config.document, config.document.get("text_config") or {})
            values = [part.get(name) for part in parts] + [getattr(tokenizer, name, None)]
            lists = (value if isinstance(value, list) else [value] for value in values)
            return frozenset(token for each in lists for token in each if type(token) is int)

        pad, bos, eos = (token_ids(f"{kind}_token_id") for kind in ("pad", "bos", "eos"))
        if tokenizer is None:
            return cls(pad, bos, eos, opening=bos, special=None)
        added = tokenizer.added_tokens_decoder.items()
        special = {number: token.content for number, token in added if token.special}
        opening = (bos - pad - eos) | bos.intersection(tokenizer.encode("a")[:1])
        return cls(pad, bos, eos, opening, special)

    def strip_ids(self, ids: list[int]) -> list[int]:
        runs = [(token, len(list(run))) for token, run in groupby(ids)]
        real: list[int] = []
        for number, (token, count) in enumerate(runs):
            is_first, is_last = number == 0, number == len(runs) - 1
            if count < self._shortest_run(token, at_an_end=is_first or is_last):
                real += [token] * count
            elif is_first:
                if token in self.opening and not is_last:
                    real.append(token)
            # Where the EOS pads, the first one ends the text, unless one before a line break has.
            elif token in self.eos and self.eos.isdisjoint(real[-2:]):
                real.append(token)
        return real

    def strip_text(self, text: str) -> str:
        """Strips the ends of a text that was decoded from padded ids, as `strip_ids` would."""
        names = self.special or {}
        endings = tuple(names[token] for token in self.eos & names.keys())
        for token in sorted((self.pad | self.eos | self.bos) & names.keys()):
            name, start, end = names[token], 0, len(text)
            while text.startswith(name, start):
                start += len(name)
            while text.endswith(name, start, end):
                end -= len(name)
            before, middle, after = text[:start], text[start:end], text[end:]
            shortest = len(name) * self._shortest_run(token, at_an_end=True)
            if len(before) >= shortest:
                before = name if token in self.opening and middle else ""
            if len(after) >= shortest:
                has_ended = middle.removesuffix("\n").endswith(endings)
                after = name if token in self.eos and not has_ended else ""
            text = before + middle + after
        return text

    def _shortest_run(self, token: int, *, at_an_end: bool) -> float:
        """Returns the length from which a run of this token is padding."""
        is_bos_or_eos = token in self.bos or token in self.eos
        is_special = self.special is not None and token in self.special
        if at_an_end:
            # Some configs name an ordinary token, such as `!`, as their pad token.
            if token in self.pad and not is_bos_or_eos and (is_special or self.special is None):
                return 1
            if token in self.pad or is_bos_or_eos or is_special:
                return 2
        # Arrays are padded with zeros where a model names no pad token.
        if token in self.pad or token in self.eos or (token == 0 and at_an_end):
            return _LONG_RUN
        return float("inf")
