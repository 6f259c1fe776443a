"""Sets the limits on a dataset, and builds the error with which a dataset is refused."""

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError

ROW_SIZE = 64 * 2**20
"""The largest row, in characters, or in bytes for Parquet. A million tokens take about 4 MiB."""
NESTING = 100
MESSAGES = 100_000
FILES = 100_000
IMAGES = 64
"""The most images in a row."""
IMAGE_SIZE = 32 * 2**20
"""The largest image file, in bytes. In Base64 it still fits a row."""
IMAGE_PIXELS = 2**26
"""The most pixels in an image, checked before it is decoded, and in a row. They take 256 MiB."""
BLANK_LINES = 2_000_000
"""The longest run of blank lines. A spreadsheet may write all of its million empty rows."""
EXPANSION = {"gzip": 1000, "zstd": 10_000}
"""The highest compression ratios. Text reaches about 5, and heavily padded ids stay below these."""
FREE_EXPANSION = 16 * 2**20
"""The number of bytes to which any compressed file may expand, however small it is."""

ROW_TOO_LARGE = f"the row is larger than {ROW_SIZE >> 20} MiB: split it, or cut it short"
IMAGE_TOO_LARGE = f"it is larger than {IMAGE_SIZE >> 20} MiB: scale it down"
TOO_DEEP = f"the row is nested more than {NESTING} levels deep"


def max_skipped_rows(samples: int) -> int:
    """Returns how many bad rows may be skipped. With more, the settings are probably wrong."""
    return max(1000, 10 * samples)


def refusal(message: str) -> StageError:
    return StageError(Cause.INVALID_DATASET, message)
