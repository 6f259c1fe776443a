"""The safetensors file that is written piece by piece."""

import json
import random

import pytest
import torch
from safetensors.torch import load

from quantcal_worker.storage.tensor_stream import DTYPES, TensorMeta, as_safetensors


def test_a_stream_of_any_types_and_shapes_is_an_aligned_safetensors_file():
    for seed in range(40):
        choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        tensors, pieces = {}, []
        for name in map("é{}".format, range(choose.randint(1, 8))):
            shape = [choose.choice([0, 1, 1, 3, 5, 8]) for _ in range(choose.randint(0, 3))]
            values = torch.randint(0, 9, shape, generator=generator)
            tensors[name] = values = values.to(choose.choice(list(DTYPES.values())))
            pieces += [(name, rows) for rows in (values.split(2) if shape else [values])]
        entries = {
            name: TensorMeta(each.dtype, tuple(each.shape)) for name, each in tensors.items()
        }
        content = b"".join(as_safetensors(entries, pieces))

        found, start = load(content), 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:start])
        assert found.keys() == tensors.keys()
        for name, each in tensors.items():
            assert found[name].dtype == each.dtype
            assert torch.equal(found[name].double(), each.double())
            assert (start + header[name]["data_offsets"][0]) % each.dtype.itemsize == 0


@pytest.mark.parametrize(
    "pieces",
    [
        [("a", torch.ones(2))],
        [("a", torch.ones(2)), ("b", torch.ones(1))],
        [("a", torch.ones(3)), ("b", torch.ones(1))],
        [("b", torch.ones(2)), ("a", torch.ones(2))],
        [("a", torch.ones(2).int()), ("b", torch.ones(2))],
        [("a", torch.ones(2)), ("b", torch.ones(2)), ("c", torch.ones(2))],
    ],
)
def test_a_stream_that_differs_from_its_header_fails(pieces):
    with pytest.raises(RuntimeError):
        list(as_safetensors(dict.fromkeys("ab", TensorMeta(torch.float32, (2,))), pieces))
