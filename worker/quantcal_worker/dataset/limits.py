"""What a dataset may not exceed, and the error for all that is wrong with one."""

from quantcal_api.outcome import Cause
from quantcal_worker.errors import StageError

ROW_SIZE = 64 * 2**20
"""In characters, or bytes in Parquet. A million tokens take about a sixteenth of it."""
NESTING = 100
MESSAGES = 100_000
FILES = 100_000
BLANK_LINES = 2_000_000
"""In a run. A spreadsheet may write all of its million empty rows."""
EXPANSION = {"gzip": 1000, "zstd": 10_000}
"""Above what ids that are nearly all padding reach. Text reaches about 5."""
FREE_EXPANSION = 16 * 2**20
"""So many bytes may come of any compressed file, however small."""

ROW_TOO_LARGE = f"the row is larger than {ROW_SIZE >> 20} MiB: split it, or cut it short"
TOO_DEEP = f"the row is nested more than {NESTING} levels deep"


def skippable(samples: int) -> int:
    """With more bad rows than this it is the settings that are wrong, not the rows."""
    return max(1000, 10 * samples)


def refusal(message: str) -> StageError:
    return StageError(Cause.INVALID_DATASET, message)
