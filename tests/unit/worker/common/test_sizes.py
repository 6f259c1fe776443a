import pytest

from quantcal_worker.common.sizes import format_size


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (1536, "1.5 KiB"),
        (1_048_576, "1.0 MiB"),
        (1_000_000_000, "953.7 MiB"),
        (1_073_741_824, "1.0 GiB"),
        (1_342_177_280_000, "1,250.0 GiB"),
    ],
)
def test_a_size_is_written_in_binary_units(size, text):
    assert format_size(size) == text
