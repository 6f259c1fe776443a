"""Makes and saves datasets of token ids."""

import json
import random

from tests.support.families import VOCABULARY


def token_rows(lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


def write_rows(path, rows):
    path.write_text("".join(f'{{"input_ids": {row}}}\n' for row in rows))
    return path


def write_token_rows(path, lengths, seed=0):
    return write_rows(path, token_rows(lengths, seed))


def read_rows(path):
    return [json.loads(line)["input_ids"] for line in path.read_text().splitlines()]
