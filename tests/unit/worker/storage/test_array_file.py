"""Our packer of NumPy arrays agrees with the safetensors library, and notices damage."""

import numpy as np
import pytest
import safetensors.numpy

from quantcal_worker.storage import array_file


def test_the_file_has_the_bytes_that_the_library_writes():
    types = ("?", "i1", "u1", "i2", "u2", "f2", "i4", "u4", "f4", "i8", "u8", "f8")
    arrays = {f"{name}:{t}": np.arange(6).astype(t).reshape(2, 3) for t in types for name in "ba"}
    arrays["empty"], metadata = np.empty((3, 0), np.int16), {"sites": '[{"name": "a"}]'}
    content = safetensors.numpy.save(arrays, metadata)
    assert array_file.pack(arrays, metadata) == content
    np.testing.assert_equal(array_file.unpack(content), (arrays, metadata))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: content[:-1] + b"\xff", "wrong checksum"),
        (lambda content: content[:-1], "its header describes"),
        (lambda content: content[:8] + b"[" + content[9:], "damaged header"),
        (lambda _: b"", "not a safetensors file"),
    ],
)
def test_a_damaged_file_is_refused(damage, words):
    content = array_file.pack({"a": np.arange(6)}, {}, checksum=True)
    assert array_file.unpack(content)[0]["a"].tolist() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match=words):
        array_file.unpack(damage(content))
